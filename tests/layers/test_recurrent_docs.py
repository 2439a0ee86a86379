"""The manual's code, recipes and weight counts, and the two examples."""

import json
import re
import runpy

import keras
import numpy as np
import pytest
import torch

from keras_seqlab import layers
from tests.docs import code_blocks, run_blocks
from tests.helpers import ROOT, assert_close, normal, run_python
from tests.reference import recurrent

X = normal(3, 6, 4)
read_series = runpy.run_path(ROOT / "examples" / "series_csv.py")["read_series"]


def recipe(name):
    (block,) = (block for block in code_blocks("recurrent.md") if f"def {name}(" in block)
    return run_blocks("import numpy as np", block)[name]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["recurrent.md", "training-recurrent.md", "custom-cell.md"])
def test_the_code_runs_and_its_assertions_hold(page):
    assert "ksl" in run_blocks(*code_blocks(page))


@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        (torch.nn.RNN, layers.SimpleRNN, {}),
        (torch.nn.GRU, layers.GRU, {}),
        (
            torch.nn.LSTM,
            lambda units, **options: layers.LSTM(units, projection_dim=2, **options),
            {"proj_size": 2},
        ),
    ],
    ids=["rnn", "gru", "projected_lstm"],
)
def test_weights_move_from_torch(theirs, ours, options):
    peer = theirs(4, 3, num_layers=2, bidirectional=True, batch_first=True, **options)
    stack = [layers.BRNN(ours(3, return_sequences=True)) for _ in range(2)]
    model = keras.Sequential([keras.Input((None, 4)), *stack])
    model.set_weights(recipe("from_torch")(peer))
    assert_close(model.predict_on_batch(X), peer(torch.tensor(X))[0].detach().numpy())


def test_weights_move_from_the_layout_of_addons():
    weights = [normal(*shape, seed=k) for k, shape in enumerate([(4, 12), (3, 12), (12,), (3,), (3,), (3,)])]
    layer = layers.PeepholeLSTM(3, return_sequences=True)
    layer.build(X.shape)
    layer.set_weights(recipe("from_addons")(*weights))
    assert_close(layer(X)[0], recurrent.lstm([*weights[:3], weights[3:]], X[0], peepholes="ifo")[0])


def test_the_table_counts_each_cell_s_weights():
    page = (ROOT / "docs" / "recurrent.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)\(?(.*?)\)?` \|.*\| `(.*n\(m.*)` \| `hidden`", page, re.MULTILINE)
    assert len(rows) == 9
    for name, options, formula in rows:
        layer = getattr(layers, name)(8, **eval(f"dict({options})"))
        with keras.StatelessScope(initialize_variables=False):
            layer.build((None, None, 3))
        formula = re.sub(r"(?<=[\w)])(?=[a-zA-Z(])", "*", formula.replace("²", "**2").replace("/2K", "/2/K"))
        assert layer.count_params() == eval(formula, {"m": 3, "n": 8, "L": 2, "K": 4})


@pytest.mark.parametrize(
    "text",
    [
        "day,sales\n2024-01-01,-1.5\n2024-01-02,1200\n",
        '\ufeffReport\r\n\r\nday, Sales \r\n1,-1.5\r\n,\r\n2,"1,200"',
        "sales;day\n-1,5;1\n1.200,00;2\n",
        "day\tsales\n2024-01-02\t1.2e3\n2024-01-01\t−1.5\n",
        "time,sales\n2024-01-01 10:00,1200\n2024-01-01 09:00,-1.5\n",
        "time,sales\n2024/01/02 9am,1200\n2024/01/01 9am,-1.5\n",
        "sales\n-1,5\n1200\n",
    ],
    ids=["clean", "spreadsheet", "decimal_comma", "newest_first", "one_day", "other_times", "lone_column"],
)
def test_a_series_reads_the_same_however_it_was_saved(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_series(tmp_path / "a.csv", "sales") == [-1.5, 1200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("day,units\n1,2\n", "No column is named 'sales'.*day,units"),
        ("day,sales\n1,2\n2,n/a\n", "Line 3 holds 'n/a'"),
        ("day,sales\n1,2\n2,\n", "Line 3 has no value"),
        ("day,sales\n1,1,200\n", "Line 2 has more cells"),
        ("day;sales\n1;1.200\n", "Line 2.*1.2 or 1200.*--decimal"),
        ("day,sales\n1,2\nTotal,2\n", "Line 3 looks like a total"),
        ("sales,Sales\n1,2\n", "Several columns"),
    ],
)
def test_a_series_is_never_guessed(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_series(tmp_path / "a.csv", "sales")


@pytest.mark.slow
def test_forecast_beats_the_last_value_and_streams_the_same(tmp_path):
    wave = 1000 + np.sin(np.arange(303) / 2)
    np.savetxt(tmp_path / "a.csv", wave[:300], header="$level_$", comments="")
    arguments = ["a.csv", "--column", "$level_$", "--epochs", 8, "--window", 24, "--horizon", 3]
    printed = run_python(ROOT / "examples" / "forecast.py", *arguments, cwd=tmp_path).stdout
    model, baseline, streamed = map(float, re.findall(r"(?::|at most) +(\S+)$", printed, re.MULTILINE))
    assert model < baseline / 5
    assert streamed < 1e-5
    written = np.loadtxt(tmp_path / "output" / "forecast" / "forecast.csv", delimiter=",", skiprows=1)
    assert np.abs(written - np.column_stack([[301, 302, 303], wave[300:303]])).max() < 0.15


@pytest.mark.slow
def test_compare_cells_learns_a_tune(tmp_path):
    tune = [[60, 64], [], [62], [67]] * 2
    (tmp_path / "a.json").write_text(json.dumps({"train": [tune] * 32, "valid": [tune], "test": [tune]}))
    arguments = ["a.json", "--cells", "gru", "--weights", 6000, "--epochs", 25, "--learning-rate", 0.05]
    printed = run_python(ROOT / "examples" / "compare_cells.py", *arguments, cwd=tmp_path).stdout
    _, name, _, weights, _, _, test, *_ = printed.splitlines()[2].split("|")
    assert name.strip() == "gru"
    assert 4000 < int(weights.replace(",", "")) <= 6000
    assert float(test) < 0.5  # the keys' frequencies alone give 2.2
    assert (tmp_path / "output" / "compare_cells.png").exists()
