// Time and bytes on whichever rank has the largest piece.
#pragma once

#include "planner/common/hardware.h"
#include "planner/common/training.h"
#include "planner/model_search/trace.h"

namespace shardwright::model_search {

struct Price {
  double seconds = 0;
  /// Bytes received, and bytes of buffers that live only while it runs.
  double traffic = 0, scratch = 0;

  Price& operator+=(const Price& other) {
    seconds += other.seconds;
    traffic += other.traffic;
    scratch = std::max(scratch, other.scratch);
    return *this;
  }
};

struct Machine {
  planner::Hardware hardware;
  /// Per mesh axis.
  std::vector<planner::Group> groups;
  planner::Optimizer optimizer;

  Backend backend() const { return Backend::named(hardware.backendName, hardware.onHost); }
  /// `bytes` are those of the rank's whole buffer.
  Price collective(planner::Collective kind, int axis, double bytes) const;
  /// An entry of the traffic log, in which this rank receives so many bytes.
  Price logged(std::string_view kind, int axis, double received) const;
  /// One kernel that reads and writes so many bytes in all.
  double streamSeconds(double bytes) const;
  /// The operator on these pieces, without communication. Null stands for a number or an undefined result.
  Price compute(const Signature& signature, const std::vector<LayoutPtr>& operands,
                const std::vector<LayoutPtr>& results) const;
  /// What a rank does beside the plain kernel when it exchanges halos, or else statistics.
  Price aroundExchange(const Signature& signature, const std::vector<LayoutPtr>& operands, bool halos) const;
  double viewSeconds() const;
  /// The optimizer's update of a piece.
  double updateSeconds(double bytes, double elementBytes) const;
};

/// The busiest rank's part of a call. The lists are as for Machine::compute.
planner::Effort effortOf(const Signature& signature, const std::vector<LayoutPtr>& operands,
                         const std::vector<LayoutPtr>& results, bool onHost);
Shape largestPiece(const Layout& layout);
double pieceBytes(const Layout& layout, double elementBytes);

}  // namespace shardwright::model_search
