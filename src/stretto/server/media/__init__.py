"""Pictures, transcripts and voices, as the routes name and write them."""
