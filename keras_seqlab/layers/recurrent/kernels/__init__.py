"""Recurrent layers as compiled loops over NumPy arrays, for a CPU. Nothing else imports Numba.

From the bottom up: `vectors` and `products` are the arithmetic, `cells` has one step of each cell, `driver`
takes some sequences through all their steps, and `batch` shares a batch among threads.
"""
