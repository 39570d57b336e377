"""One stage: plan, collect, train, fit, calibrate and publish."""
