"""The parts that CTC's decoders and its alignment share. They work on one sequence, with the blank first."""
