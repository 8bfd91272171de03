"""A third-party encoder: the mean colour of each quadrant."""

import torch
from PIL.Image import Resampling

from pnps.encoders import ENCODERS
from pnps.features import ComponentState, Features
from pnps.images.pixels import apply_preprocessing, build_preprocessing


class ColourEncoder(torch.nn.Module):
    feature_names, input_size = ("embedding",), 16

    def forward(self, pixels, feature_names):
        quadrants = torch.nn.functional.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 8)
        return {"embedding": quadrants.flatten(1) / 255}

    def get_preprocessing(self):
        return build_preprocessing(self.input_size, crop=False, resample=Resampling.BILINEAR)

    def preprocess_image(self, image):
        return apply_preprocessing(image, self.get_preprocessing())

    def encode_images(self, pixels, feature_names):
        return Features(self(pixels, feature_names))

    def build_export_module(self, precision):
        return self

    def get_state(self):
        return ComponentState("colour")

    @classmethod
    def from_state(cls, state):
        return cls()


ENCODERS.register_class("colour", ColourEncoder)
