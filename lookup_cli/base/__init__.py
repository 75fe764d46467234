"""What every part may need: drafts, declared settings, threads and limits."""
