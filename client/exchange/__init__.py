"""A site's side of the exchange: its app, its checks on requests, and its sums."""
