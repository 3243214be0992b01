// How pending gradients are grouped into messages, which the planner must know too.
#pragma once

namespace shardwright {

constexpr double kBucketBytes = 25 << 20;

/// A gradient that travels alone is summed where it lies. On a CPU that pays early: a copy costs more than a
/// message there, most of it for touching fresh pages.
constexpr bool travelsAlone(double bytes, bool onCpu) { return bytes >= (onCpu ? 1 << 20 : kBucketBytes); }

}  // namespace shardwright
