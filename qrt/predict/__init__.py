"""From users' files to answers: runs, jobs, decoding and drawing."""
