"""What passes from the compiler to a run: data with no addresses, and where it is kept."""
