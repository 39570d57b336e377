"""The most that fedslide takes of anything. Each is well above what a hospital brings."""

MESSAGE_BYTES = 1 << 30
BAG_ROWS = 1_000_000
BAG_NUMBERS = 1 << 30
FEATURE_WIDTH = 16_384
SLIDE_SIDE = 1_000_000
TABLE_BYTES = 100 << 20
TABLE_ROWS = 1_000_000
CLASSES = 1000
BATCH_PATIENTS = 1_000_000
OFFERS = 1000
# A second's worth, and how many may come at once.
SITE_REQUESTS, SITE_BURST = 200, 2000
STRANGER_REQUESTS, STRANGER_BURST = 5, 100
