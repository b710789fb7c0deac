from fairderm.registry.model_files import get_model_directory, write_model_directory
from fairderm.study.study import Study

ENCODER_PATH = "artifacts/predictor/encoder.safetensors"


def test_versions_share_identical_encoders_only(tmp_path):
    study, encoders = Study(tmp_path), {"a": b"first", "b": b"other", "c": b"first"}
    for content, weights in encoders.items():
        with write_model_directory(study, content) as directory:
            (directory / ENCODER_PATH).parent.mkdir(parents=True)
            (directory / ENCODER_PATH).write_bytes(weights)
    paths = {content: get_model_directory(study, content) / ENCODER_PATH for content in encoders}
    assert {content: path.read_bytes() for content, path in paths.items()} == encoders
    assert paths["a"].samefile(paths["c"])
