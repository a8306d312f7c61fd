"""Lookup tables over a file with a word on each line."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def index_table_from_file(
    path: str, num_oov_buckets: int = 0, vocab_size: int | None = None, default_value: int = -1
) -> Any:
    """Gives a word's line, counted from 0. Other words get the default, or a bucket after those."""
    line, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
    source = tf.lookup.TextFileInitializer(path, tf.string, line, tf.int64, number, vocab_size)
    if num_oov_buckets:
        return tf.lookup.StaticVocabularyTable(source, num_oov_buckets)
    return tf.lookup.StaticHashTable(source, default_value)


def index_to_string_table_from_file(
    path: str, vocab_size: int | None = None, default_value: str = "UNK"
) -> Any:
    """Gives the word on a line."""
    line, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
    source = tf.lookup.TextFileInitializer(path, tf.int64, number, tf.string, line, vocab_size)
    return tf.lookup.StaticHashTable(source, default_value)
