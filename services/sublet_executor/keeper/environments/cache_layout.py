"""The folders in a user's cache."""

# What jobs see as ~/.cache.
FILES = "files"
# A folder for each set-up's command, which holds its entries.
SETUPS = "setups"
# A folder for each image's digest, which holds its entry.
IMAGES = "images"
