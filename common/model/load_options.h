#pragma once

#include <filesystem>

#include "kernels/quantized.h"

namespace kvrelay {

struct LoadOptions {
  // Of the layers' matrices. Under either quantised format the token embedding and the head are
  // int8, since the logits suffer most from their errors; all else stays as stored.
  WeightFormat weights = WeightFormat::kAsStored;
  // Where quantised matrices are kept between starts. Empty for nowhere.
  std::filesystem::path cache_folder;
};

}  // namespace kvrelay
