"""Tests of the compiler behind `port`, part by part."""
