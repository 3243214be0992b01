// Tells the plugin whether a CUDA stream is being captured, for releases of torch whose streams cannot.
#include <c10/cuda/CUDAStream.h>

#include "plugin/comm/streams.h"

namespace shardwright {
namespace {

bool cudaStreamCaptures(const c10::Stream& stream) {
  if (stream.device_type() != c10::kCUDA || stream.id() == 0) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(c10::cuda::CUDAStream(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

const bool captureProbeInstalled = (streams::captureProbe = cudaStreamCaptures, true);

}  // namespace
}  // namespace shardwright
