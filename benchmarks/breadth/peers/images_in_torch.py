"""timm, torchvision and MONAI, channels last, with a loader process for each core."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.unet_twin import twin

torch.set_flush_denormal(True)  # As TensorFlow does.
LOADER = {"num_workers": os.cpu_count(), "persistent_workers": True}


def fit(model, loader, out, epochs=1, loss=nn.functional.cross_entropy, prepare=lambda x: x):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(epochs):
        for x, y in loader:
            loss(model(prepare(x)), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.save(model.state_dict(), out)


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


def channels_last_3d(x):
    return x.to(memory_format=torch.channels_last_3d)


def feed(folder, out, epochs):
    """The model is next to nothing, so this times the input pipeline."""
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    loader = DataLoader(ImageFolder(folder, v2.Compose(steps)), 32, shuffle=True, **LOADER)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 224**2, 4))
    fit(model, loader, out, int(epochs), prepare=lambda x: x / 255)


def resnet(folder):
    import timm
    from torchvision.datasets import ImageFolder

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return channels_last(model), ImageFolder(folder, transform)


def train_resnet(folder, out):
    """Batch norm keeps its stored statistics, as under gacli's default for a pretrained model."""
    model, images = resnet(folder)
    fit(model.eval(), DataLoader(images, 32, shuffle=True, **LOADER), out, prepare=channels_last)


@torch.inference_mode()
def predict_images(folder, out):
    model, images = resnet(folder)
    loader = DataLoader(images, 16, **LOADER)
    rows = torch.cat([model.eval()(channels_last(x)).softmax(-1) for x, _ in loader])
    Path(out).write_text("".join(f"{row}\n" for row in rows.tolist()))


def fit_unet(model, batches, out, prepare):
    from monai.losses import DiceCELoss

    loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    fit(prepare(model), batches, out, loss=loss, prepare=prepare)


def train_masks(net, folder, out):
    folders = Path(folder, "images"), Path(folder, "masks")

    def read(path):
        image, mask = (np.array(Image.open(one / path.name)) for one in folders)
        return torch.from_numpy(image).permute(2, 0, 1) / 255, torch.from_numpy(mask)[None].long()

    pairs = list(map(read, folders[0].iterdir()))
    fit_unet(twin(net), DataLoader(pairs, 8, shuffle=True), out, channels_last)


def read_volume(path, standardized=True):
    import nibabel

    x = torch.from_numpy(nibabel.load(path).get_fdata(dtype=np.float32))[None]
    return (x - x.mean()) / x.std() if standardized else x


def train_volumes(net, folder, out):
    """Six patches hold as many voxels as a case."""
    from monai.transforms import RandCropByLabelClasses

    crop, patches = RandCropByLabelClasses([64] * 3, num_classes=3, num_samples=6), []
    for path in Path(folder, "images").iterdir():
        mask = read_volume(Path(folder, "masks", path.name), standardized=False)
        both = crop(torch.cat([read_volume(path), mask]), label=mask)
        patches += [(one.as_tensor()[:1], one.as_tensor()[1:].long()) for one in both]
    fit_unet(twin(net), DataLoader(patches, 2, shuffle=True), out, channels_last_3d)


@torch.inference_mode()
def predict_volumes(net, folder, out):
    import nibabel
    from monai.inferers import sliding_window_inference

    model = channels_last_3d(twin(net).eval())
    Path(out).mkdir()
    for path in Path(folder).iterdir():
        logits = sliding_window_inference(read_volume(path)[None], 64, 1, model, 0.5, "gaussian")
        mask = logits[0].argmax(0).byte().numpy()
        nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), Path(out, path.name))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
