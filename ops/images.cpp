// Operators on batches of images that need no halos: shuffles, grids, and pools of whole planes.
#include "ops/common/support.h"

namespace shardwright {
namespace {

// Up to `count` trailing dims are the operator's own; all others are batch dims.
std::function<void(Rule&)> batchedOver(int64_t count) {
  return [=](Rule& r) {
    const int64_t dims = std::ssize(r.operands()[0].shape);
    const Dims batch = r.factors(std::max<int64_t>(dims - count, 0));
    for (const Operand& operand : r.operands()) r.in(operand.arg, batch);
    r.out(batch);
  };
}

// Channels are blocks of pixels on one side, so a split of them must keep the blocks together.
void shufflePixels(Rule& r) {
  const bool up = r.call().given("upscale_factor");
  const int64_t side = r.call().integer(1);
  if (!r.require(r.dims(0) >= 3 && side > 0 && r.call().tensor(0).numel() > 0)) return;
  const Dims batch = r.factors(r.dims(0) - 3), f = r.factors(3);
  const Dims deep = batch + Dims{f[0].times(side * side), f[1], f[2]};
  const Dims wide = batch + Dims{f[0], f[1].times(side), f[2].times(side)};
  r.in(0, up ? deep : wide).out(up ? wide : deep).linear(0);
}

SHARDWRIGHT_RULES(images) {
  rule({"pixel_shuffle", "pixel_unshuffle"}, shufflePixels);
  rule({"channel_shuffle", "native_channel_shuffle"}, [](Rule& r) { keepOtherDims(r, {1}); }).linear();
  rule({"adaptive_max_pool2d", "adaptive_max_pool2d_backward", "fractional_max_pool2d_backward",
        "max_unpool2d", "col2im"},
       batchedOver(2));
  rule({"adaptive_max_pool3d", "adaptive_max_pool3d_backward", "fractional_max_pool3d_backward",
        "max_unpool3d", "im2col"},
       batchedOver(3));
  rule({"fractional_max_pool2d", "fractional_max_pool3d"}, [](Rule& r) {
    const bool batched = r.dims(0) == std::ssize(r.call().ints("output_size")) + 2;
    r.einsum(batched ? "n c, n c -> n c" : "c, _ c -> c");
  });
  rule({"grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"}, "n c, n h w -> n c h w");
  rule({"grid_sampler_2d_backward", "grid_sampler_3d_backward"}, "n c h w, n c, n h w -> n c, n h w")
      .reduces("c h w");
  rule({"cudnn_grid_sampler_backward"}, "n c, n h w, n c h w -> n c, n h w").reduces("c h w");
  rule({"cudnn_affine_grid_generator", "cudnn_affine_grid_generator_backward"}, "n -> n").sizes("N", "n");
  rule({"affine_grid_generator"}, "n -> n").sizes("size", "n");
}

}  // namespace
}  // namespace shardwright
