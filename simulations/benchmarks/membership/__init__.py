"""How well a coordinator can tell a site's training patients from its other patients."""
