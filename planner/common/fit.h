#pragma once

#include <span>

namespace shardwright::planner {

struct Point {
  double x = 0;
  double y = 0;
};

struct Line {
  double intercept = 0;
  double slope = 0;
  double operator()(double x) const { return intercept + slope * x; }
};

// Ordinary least squares. The points need two distinct x.
Line fitLine(std::span<const Point> points);

// The least-squares parabola, evaluated at `x`. The points need three distinct x.
double fitParabolaAt(std::span<const Point> points, double x);

// A fixed cost plus a cost per unit, for positive times: least relative error, so that small samples count
// as much as large ones. The intercept is never negative and the slope is always positive.
Line fitCost(std::span<const Point> points);

int distinctX(std::span<const Point> points);

}  // namespace shardwright::planner
