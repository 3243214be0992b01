#include "planner/common/fit.h"

#include <algorithm>
#include <set>
#include <vector>

namespace shardwright::planner {
namespace {

template <typename Weight>
Line fitWeighted(std::span<const Point> points, Weight weight) {
  double total = 0;
  Point mean;
  for (const Point& p : points) {
    total += weight(p);
    mean = {mean.x + weight(p) * p.x, mean.y + weight(p) * p.y};
  }
  mean = {mean.x / total, mean.y / total};
  double covariance = 0;
  double variance = 0;
  for (const Point& p : points) {
    covariance += weight(p) * (p.x - mean.x) * (p.y - mean.y);
    variance += weight(p) * (p.x - mean.x) * (p.x - mean.x);
  }
  const double slope = covariance / variance;
  return {mean.y - slope * mean.x, slope};
}

}  // namespace

Line fitLine(std::span<const Point> points) {
  return fitWeighted(points, [](const Point&) { return 1.0; });
}

// Adds to the best line the part of x squared that no line explains, which avoids the normal equations'
// loss of precision.
double fitParabolaAt(std::span<const Point> points, double x) {
  std::vector<Point> squares;
  for (const Point& p : points) squares.push_back({p.x, p.x * p.x});
  const Line explained = fitLine(squares);
  const auto bend = [&](double at) { return at * at - explained(at); };
  double along = 0;
  double norm = 0;
  for (const Point& p : points) {
    along += bend(p.x) * p.y;
    norm += bend(p.x) * bend(p.x);
  }
  return fitLine(points)(x) + along / norm * bend(x);
}

Line fitCost(std::span<const Point> points) {
  if (distinctX(points) >= 2) {
    const Line line = fitWeighted(points, [](const Point& p) { return 1 / (p.y * p.y); });
    if (line.intercept >= 0 && line.slope > 0) return line;
    if (line.slope <= 0) {
      // Noise hides the slope: split the largest sample's time evenly between the two terms.
      const Point largest = std::ranges::max(points, {}, &Point::x);
      return {largest.y / 2, largest.y / 2 / largest.x};
    }
  }
  double along = 0;
  double norm = 0;
  for (const Point& p : points) {
    along += p.x / p.y;
    norm += p.x * p.x / (p.y * p.y);
  }
  return {0, along / norm};
}

int distinctX(std::span<const Point> points) {
  std::set<double> seen;
  for (const Point& p : points) seen.insert(p.x);
  return static_cast<int>(seen.size());
}

}  // namespace shardwright::planner
