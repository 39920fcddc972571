"""Tests the roofline model on a small HLO program whose costs are known."""

import pytest

from benchmarks import roofline

HLO_TEXT = """HloModule example

%slice_rows (matrix: f32[1000,1000]) -> f32[10,1000] {
  %matrix = f32[1000,1000]{1,0} parameter(0)
  ROOT %rows = f32[10,1000]{1,0} slice(%matrix), slice={[0:10], [0:1000]}
}

%body (carry: f32[1000,1000]) -> f32[10,1000] {
  %carry = f32[1000,1000]{1,0} parameter(0)
  ROOT %sliced = f32[10,1000]{1,0} fusion(%carry), kind=kLoop, calls=%slice_rows
}

ENTRY %main (a: f32[4000,1000], b: f32[1000,1000]) -> f32[10,1000] {
  %a = f32[4000,1000]{1,0} parameter(0)
  %b = f32[1000,1000]{1,0} parameter(1)
  %product = (f32[4000,1000]{1,0}, s8[999]{0}) custom-call(%a, %b), \
custom_call_target="__cublas$lt$matmul", \
backend_config={"lhs_contracting_dimensions":["1"],PRECISION}
  ROOT %loop = f32[10,1000]{1,0} while(%b), condition=%condition, body=%body, \
backend_config={"known_trip_count":{"n":"3"}}
}
"""


@pytest.mark.parametrize(
    ("precision", "flops_per_second"), [("DEFAULT", 250e12), ("HIGHEST", 45e12)]
)
def test_roofline_counts_products_slices_and_loop_iterations(precision, flops_per_second):
    product_kernel, slice_kernel = roofline.list_kernels(HLO_TEXT.replace("PRECISION", precision))
    assert product_kernel[1:] == pytest.approx((1, 36e6, 2e-6 + 8e9 / flops_per_second))
    assert slice_kernel[1:] == pytest.approx((3, 3 * 80_000, 3 * (2e-6 + 80_000 / 2.7e12)))
