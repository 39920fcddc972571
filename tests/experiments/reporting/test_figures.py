"""The figures of a report, from plain arrays."""

import io

import numpy as np

from experiments.reporting.figures import plot_image_episode


def test_class_name_that_is_not_utf8_is_rendered_with_an_escape():
    image, name = np.zeros((2, 2, 3)), b"caf\xe9".decode(errors="surrogateescape")
    figure = plot_image_episode([(image, name)], [(image, name, True)])
    figure.savefig(io.BytesIO(), format="png")
    assert figure.axes[0].get_title() == "caf\\udce9"


def test_long_class_name_is_wrapped_whole():
    figure = plot_image_episode([(np.zeros((2, 2, 3)), "Tomato Septoria leaf spot")], [])
    assert figure.axes[0].get_title() == "Tomato Septoria leaf\nspot"
