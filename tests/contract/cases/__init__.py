"""Every layer, and every option that changes its equations, beside those equations in NumPy."""

from tests.contract.cases import labelling, recurrent, transformer

CASES = recurrent.CASES | transformer.CASES | labelling.CASES
