"""TFLite Micro's `Signal*` custom operators."""
