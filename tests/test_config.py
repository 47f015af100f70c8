import dataclasses
import json

import pytest

from helpers import ROOT
from vcllm_comm import Config, ConfigError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0.4}, "from 0.5 to 8"),
        ({"bits": 9}, "from 0.5 to 8"),
        ({"bits": float("nan")}, "from 0.5 to 8"),
        ({"bits": True}, "must be a number"),
        ({"bits": "2,5"}, "must be a number"),
        ({"weight_bits": 0}, "weight_bits must be from 0.5 to 8"),
        ({"bit": 2}, "Did you mean 'bits'"),
        ({"Error_Feedback": True}, "Did you mean 'error_feedback'"),
        ({"codec": "vp9"}, "Choose from auto, hevc, h264"),
        ({"codec": "h265"}, "Did you mean 'hevc'"),
        ({"backend": "nvec"}, "Did you mean 'nvenc'"),
        ({"error_feedback": "maybe"}, "true or false"),
        ({"start_step": -1}, "must be an integer"),
        ({"start_step": 1.5}, "must be an integer"),
        ({"exclude": [3]}, "list of patterns"),
        ({"state_dtype": "half"}, "float32, bfloat16, int4"),
    ],
)
def test_invalid_setting_error_names_the_remedy(options, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_dict(options)


def test_config_is_frozen_and_hashable():
    config = Config(exclude=["a*"])
    assert {config} == {Config(exclude="a*")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.bits = 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_file_accepts_common_encodings_and_string_values(tmp_path, encoding):
    path = tmp_path / "config.json"
    text = '{\r\n"bits": "1.5", "codec": "HEVC", "error_feedback": "False", "start_step": "3"}\r\n'
    path.write_bytes(text.encode(encoding))
    assert Config.from_file(path) == Config(
        bits=1.5, codec="hevc", error_feedback=False, start_step=3
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"bits": 2,}', "not valid JSON.*line 1"),
        ('{"bits": 2, "bits": 3}', "set twice"),
        ("[2]", "must be an object"),
        (None, "Cannot read"),
    ],
)
def test_invalid_file_error_names_the_file(tmp_path, text, message):
    path = tmp_path / "mine.json"
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        Config.from_file(path)
    assert "mine.json" in str(raised.value)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.json")), ids=lambda path: path.name)
def test_presets_load(path):
    assert Config.from_file(path).bits == json.loads(path.read_text())["bits"]
