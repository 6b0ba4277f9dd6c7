"""Where NVIDIA's wheels put their files."""

from importlib import metadata


def _locate(distribution, path):
    return metadata.distribution(distribution).locate_file(path)


def library():
    return _locate("nvidia-cudnn-cu13", "nvidia/cudnn/lib/libcudnn.so.9")


def include_flags():
    cudnn = _locate("nvidia-cudnn-cu13", "nvidia/cudnn/include")
    return [f"-isystem{cudnn}", f"-isystem{_locate('nvidia-cuda-runtime', 'nvidia/cu13/include')}"]
