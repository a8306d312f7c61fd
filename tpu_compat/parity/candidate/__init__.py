"""Steps the side under test, on the modern backend."""
