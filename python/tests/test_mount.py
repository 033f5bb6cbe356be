import signal
import subprocess

import numpy
import torch
import torchvision
from PIL import Image


def test_torchvisions_own_image_folder_reads_a_mount_as_it_reads_the_source(tmp_path):
    source, mounted, noise = tmp_path / "source", tmp_path / "mnt", numpy.random.default_rng(0)
    for number in range(120):
        folder = source / ["cat", "cat-like", "dog/puppy"][number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = noise.integers(256, size=(32, 32, 3), dtype="uint8")
        Image.fromarray(pixels).save(folder / f"{number}.{['png', 'jpg'][number % 2]}")
    subprocess.run(["phdfs", "put", source, "/mounted"], check=True)

    def epoch(root):
        images = torchvision.datasets.ImageFolder(root, torchvision.transforms.ToTensor())
        options = dict(shuffle=True, num_workers=2, generator=torch.Generator().manual_seed(0))
        return images.classes, list(torch.utils.data.DataLoader(images, 16, **options))

    with subprocess.Popen(["phdfs", "mount", "/mounted", mounted], stdout=subprocess.PIPE) as mount:
        try:
            assert mount.stdout.readline(), "the mount did not start"
            classes, batches = epoch(mounted)
        finally:
            mount.send_signal(signal.SIGINT)
    assert mount.returncode == 0
    assert classes == ["cat", "cat-like", "dog"]
    torch.testing.assert_close(batches, epoch(source)[1], rtol=0, atol=0)
