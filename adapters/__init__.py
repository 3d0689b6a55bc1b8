"""One adapter per library. Each is imported only once its library has been."""
