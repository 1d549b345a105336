#include "common/model/gguf/gguf_checkpoint.h"

#include <map>
#include <string>
#include <utility>

#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/model/gguf/config_json.h"
#include "common/model/gguf/tensor_map.h"
#include "common/model/gguf/tokenizer_json.h"

namespace kvrelay::gguf {
namespace {

std::string_view StoredRow(const MappedTensor& tensor, int64_t row) {
  const int64_t stored = tensor.row_order.empty() ? row : tensor.row_order[row];
  return tensor.bytes.substr(stored * tensor.row_bytes(), tensor.row_bytes());
}

// A tensor of floats, with its rows and columns in their own order.
std::string Reordered(const MappedTensor& tensor) {
  const size_t size = tensor.type->unit_bytes;
  std::string bytes;
  bytes.reserve(tensor.bytes.size());
  for (int64_t row = 0; row < tensor.shape.front(); ++row) {
    const std::string_view stored = StoredRow(tensor, row);
    const size_t start = bytes.size();
    bytes += stored;
    for (size_t col = 0; col < tensor.input_order.size(); ++col) {
      stored.copy(&bytes[start + tensor.input_order[col] * size], size, col * size);
    }
  }
  return bytes;
}

class Weights final : public WeightSource {
 public:
  Weights(std::shared_ptr<const MappedModel> model, TensorMap tensors)
      : model_(std::move(model)), tensors_(std::move(tensors)) {}

  std::vector<std::string> Names() const override {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& [name, tensor] : tensors_) names.push_back(name);
    return names;
  }

  TensorInfo Info(const std::string& name) const override {
    const MappedTensor& tensor = tensors_.at(name);
    const Type& type = *tensor.type;
    return {{std::string(type.name), type.float_type,
             type.float_type ? std::nullopt : std::optional(type.encoding),
             /*has_input_order=*/!type.float_type && !tensor.input_order.empty()},
            tensor.shape};
  }

  std::string_view ReadRows(const std::string& name, int64_t first_row,
                            int64_t num_rows) const override {
    const MappedTensor& tensor = tensors_.at(name);
    std::string_view bytes = tensor.bytes;
    if (!tensor.row_order.empty() || !tensor.input_order.empty()) {
      std::string& copy = reordered_[name];
      if (copy.empty()) copy = Reordered(tensor);
      bytes = copy;
    }
    return bytes.substr(first_row * tensor.row_bytes(), num_rows * tensor.row_bytes());
  }

  QuantizedRows OpenQuantized(const std::string& name) const override {
    const MappedTensor& tensor = tensors_.at(name);
    return {[&tensor](int row, QuantizedRow& out) {
              tensor.type->ReadRow(StoredRow(tensor, row).data(), out);
            },
            tensor.input_order};
  }

  std::vector<std::string_view> StoredBytes(const std::string& name) const override {
    return {tensors_.at(name).bytes};
  }

  absl::Status CheckUnchanged() const override { return CheckNotWritten(model_->files); }

  void ReleasePages() const override {
    reordered_.clear();
    for (const MappedFile& file : model_->files) file.ReleasePages();
  }

 private:
  const std::shared_ptr<const MappedModel> model_;
  const TensorMap tensors_;
  mutable std::map<std::string, std::string> reordered_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const MappedModel>> MappedModel::Open(
    const std::filesystem::path& path) {
  auto model = std::make_shared<MappedModel>();
  std::vector<Header> headers;
  for (const std::string& name : SplitNames(path)) {
    if (name != path && !IsPresent(name)) {
      return Error(absl::StatusCode::kNotFound, path.string(), " is part of a split model, but ",
                   name, " is missing; fetch it too");
    }
    KVRELAY_ASSIGN_OR_RETURN(MappedFile file, MappedFile::Open(name));
    absl::StatusOr<Header> header = ParseFile(file.contents());
    if (!header.ok()) return Annotate(header.status(), name);
    headers.push_back(*std::move(header));
    model->files.push_back(std::move(file));
  }
  absl::StatusOr<Header> whole = JoinSplits(std::move(headers));
  if (!whole.ok()) return Annotate(whole.status(), path.string());
  model->header = *std::move(whole);
  return model;
}

ModelFiles FilesOf(const std::filesystem::path& path, const Header& header,
                   const std::shared_ptr<const void>& owner) {
  const auto maker = [&](absl::StatusOr<Json> (*make)(const Header&, const std::string&)) {
    return [make, &header, owner, origin = path.string()] { return make(header, origin); };
  };
  return {path,
          {{"config.json", maker(MakeConfigJson)},
           {"generation_config.json", maker(MakeGenerationConfig)},
           {"tokenizer.json", maker(MakeTokenizerJson)},
           {"tokenizer_config.json", maker(MakeTokenizerConfig)}}};
}

absl::StatusOr<std::unique_ptr<WeightSource>> OpenWeights(std::shared_ptr<const MappedModel> model,
                                                          DecoderConfig& config) {
  KVRELAY_ASSIGN_OR_RETURN(TensorMap tensors, MapTensors(model->header, config));
  return std::make_unique<Weights>(std::move(model), std::move(tensors));
}

}  // namespace kvrelay::gguf
