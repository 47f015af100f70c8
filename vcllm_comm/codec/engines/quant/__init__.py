"""An entropy coder for levels, in place of video. Every codec uses it for side information."""
