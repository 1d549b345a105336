#pragma once

#include <filesystem>

#include "kernels/quantize.h"

namespace kvrelay {

struct LoadOptions {
  // The format of the layers' matrices. With either quantised format the token embedding and the
  // head are int8, because their errors harm the logits most. Everything else stays as stored.
  WeightFormat weights = WeightFormat::kAsStored;
  // Where quantised matrices are kept between starts. If it is empty, they are not kept.
  std::filesystem::path cache_folder;
};

}  // namespace kvrelay
