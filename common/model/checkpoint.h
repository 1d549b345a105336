#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "common/format/mapped_file.h"
#include "common/format/safetensors.h"
#include "common/model/quantized/module.h"
#include "common/model/quantized/scheme.h"
#include "common/model/weight_source.h"

namespace kvrelay {

// A checkpoint as transformers saves it: one file, or the shards that an index lists, in the
// safetensors or the PyTorch format. It owns the memory that its tensors point into.
class Checkpoint final : public WeightSource {
 public:
  // `path` is a folder, a weights file or an index. If it is a shard, the whole index that lists it
  // is opened.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path);

  // Makes the tensors of each quantised module, such as its codes and its scales, appear as one
  // quantised weight. Call it once, before any method below.
  absl::Status JoinQuantized(const QuantizationScheme& scheme);

  // Without those of quantised modules.
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  std::vector<std::string> Names() const override;
  TensorInfo Info(const std::string& name) const override;
  std::string_view ReadRows(const std::string& name, int64_t first_row,
                            int64_t num_rows) const override;
  QuantizedRows OpenQuantized(const std::string& name) const override;
  std::vector<std::string_view> StoredBytes(const std::string& name) const override;
  absl::Status CheckUnchanged() const override;
  void ReleasePages() const override;

 private:
  // The file must hold at least the tensors `listed`.
  absl::Status AddFile(const std::filesystem::path& path, const std::vector<std::string>& listed);
  absl::Status AddShards(const std::filesystem::path& index_path,
                         const std::filesystem::path& folder);
  absl::StatusOr<std::map<std::string, Tensor>> Parse(const std::filesystem::path& path,
                                                      std::string_view contents);

  std::vector<MappedFile> files_;
  std::list<std::string> copies_;  // The tensors that a PyTorch file does not hold row by row.
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, QuantizedModule> quantized_;
};

}  // namespace kvrelay
