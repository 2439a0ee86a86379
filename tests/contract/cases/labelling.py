from keras_seqlab import layers
from tests.contract.cases.case import FEATURES, Case
from tests.reference import crf

CASES = {"crf": Case(lambda: layers.CRF(FEATURES), crf.potentials, output_dtype=lambda _: "float32")}
