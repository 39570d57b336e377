"""The quantities that sites add up over patients. Nothing else computed from patients leaves a site."""
