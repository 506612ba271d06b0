// How a product is cut up; `Tiles` in tiles.py chooses these.
#pragma once

#include "device.cuh"

constexpr int kRows = ROWS;              // output rows that a warp works on
constexpr int kTeam = WARPS_PER_ROW;     // warps that share those rows, each taking part of their length
constexpr int kWarps = WARPS;            // in a block
constexpr int kDepth = LOADS_IN_FLIGHT;  // runs of each row that a lane has in flight
constexpr int kThreads = kWarps * ws::kWarp;
