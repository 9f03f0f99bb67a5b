"""Files to arrays and back: pictures, audio, tables and labels."""
