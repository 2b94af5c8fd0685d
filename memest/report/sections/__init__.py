"""What each part of a report says, for every format to set in its own way."""
