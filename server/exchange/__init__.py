"""The coordinator's side of the exchange: asking sites, and asking again."""
