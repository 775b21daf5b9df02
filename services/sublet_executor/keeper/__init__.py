"""The keeper, a separate program that is a guest's parent. It uses only the standard library."""
