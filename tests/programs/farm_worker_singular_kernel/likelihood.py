import numpy as np

TIMES = np.array([0.0, 0.0, 1.0, 2.0, 3.0, 4.0])


def log_determinant(noise):
    kernel = np.exp(-(np.subtract.outer(TIMES, TIMES) ** 2)) + noise * np.eye(6)
    factor = np.linalg.cholesky(kernel)  # HERE
    return 2 * float(np.log(factor.diagonal()).sum())
