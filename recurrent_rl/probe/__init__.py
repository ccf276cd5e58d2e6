"""Judges any gymnasium trainer from outside, by what its agent does on small envs. See docs/probe.md."""
