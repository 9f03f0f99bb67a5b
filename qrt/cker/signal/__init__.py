"""The arithmetic of TFLite Micro's signal library, from which sound's front ends are made."""
