"""Files that llama.cpp's reader takes, though its own tools would not write them so."""

import gguf
import numpy as np

from stretto.loading.gguf.file import open_file


def test_a_scalar_is_a_tensor_of_one_weight(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_tensor("scale", np.array(2.5, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensor = open_file(path).tensor("scale")
    assert np.frombuffer(path.read_bytes()[tensor.start : tensor.end], "<f4").tolist() == [2.5]


def test_a_later_part_need_give_only_its_number(llama, tmp_path):
    first = llama.write(tmp_path / "m.gguf", split_max_tensors=8)
    second = tmp_path / "m-00002-of-00003.gguf"
    data = second.read_bytes()
    assert data.count(b".count") == 2
    second.write_bytes(data.replace(b".count", b".other"))
    assert open_file(first).tensors.keys() == llama.tensors.keys()
