#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/strided_copy.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/weight_arena.h"
#include "kernels/ops.h"
#include "kernels/quantized.h"
#include "kernels/weight_store.h"

namespace kvrelay {

// Weights in host memory, in one of the two layouts below.
class CpuMatrix : public Matrix {
 public:
  virtual const std::byte* data() const = 0;

  // Writes or adds the weights of one output to out[0, num_cols()).
  virtual void ReadRow(int row, WriteMode mode, float* out) const = 0;
};

// What a back end's kernels need of a PackedMatrix.
struct PanelFormat {
  int num_lanes = 0;
  InputForm bf16_form = InputForm::kF32;  // The inputs of bf16 weights. Others always take f32.
};

// Weights as [panel][depth][2 * num_lanes] terms, padded with zeros. A panel holds two vectors'
// worth of outputs, so that each lane sums one output. A term is one weight or, for inputs in
// pairs, those of two consecutive inputs. Where bf16 terms are single, the two vectors are
// interleaved: a shift widens the first and a mask the second.
class PackedMatrix final : public CpuMatrix {
 public:
  PackedMatrix(std::span<const HostMatrix> parts, PanelFormat format, WeightArena& arena,
               ThreadPool& pool);
  // The same bytes, held by `store`. Only a few panels are in memory at a time.
  PackedMatrix(std::span<const HostMatrix> parts, PanelFormat format, WeightStore& store,
               ThreadPool& pool);

  int num_rows() const override { return num_rows_; }
  int num_cols() const override { return num_cols_; }
  int64_t size_bytes() const override { return num_panels() * panel_bytes(); }
  const std::byte* data() const override { return data_.get(); }
  void ReadRow(int row, WriteMode mode, float* out) const override;

  DType dtype() const { return dtype_; }
  InputForm input_form() const { return input_form_; }
  int depth() const {
    return RoundUp(DivideUp(num_cols_, inputs_per_term()), DepthStepOf(input_form_));
  }
  int num_panels() const { return DivideUp(num_rows_, panel_width_); }

 private:
  // Sets the shape and type, and allocates nothing.
  PackedMatrix(std::span<const HostMatrix> parts, PanelFormat format);

  int inputs_per_term() const { return InputsPerTerm(input_form_); }
  int64_t panel_bytes() const {
    return int64_t{depth()} * inputs_per_term() * panel_width_ * SizeOf(dtype_);
  }
  // One weight from each term of a row: the first, or the second of each pair.
  template <class Byte>
  Strided<Byte> RowInPanel(Byte* panel, int row, int within_term) const;
  // `out` has zeroed room for the panels.
  void Pack(std::span<const HostMatrix> parts, Range panels, std::byte* out,
            ThreadPool& pool) const;
  void PackPanel(std::span<const HostMatrix> parts, int panel, std::byte* out) const;

  int panel_width_;
  int num_rows_ = 0;
  int num_cols_;
  DType dtype_;
  InputForm input_form_;
  std::shared_ptr<const std::byte> data_;
};

// A copy of quantised weights, which the kernels read in the layout of quantized.h.
class PackedQuantized final : public CpuMatrix {
 public:
  PackedQuantized(const QuantizedMatrix& weights, WeightArena& arena);
  PackedQuantized(const QuantizedMatrix& weights, WeightStore& store);

  int num_rows() const override { return view_.num_rows; }
  int num_cols() const override { return view_.num_cols; }
  int64_t size_bytes() const override { return view_.size_bytes(); }
  const std::byte* data() const override { return view_.data; }
  void ReadRow(int row, WriteMode mode, float* out) const override {
    view_.ReadRow(row, mode == WriteMode::kAdd, out);
  }

  const QuantizedMatrix& view() const { return view_; }

 private:
  explicit PackedQuantized(const QuantizedMatrix& weights);  // Copies all but the data.

  std::shared_ptr<const std::byte> data_;
  const std::vector<int32_t> input_order_;
  QuantizedMatrix view_;
};

}  // namespace kvrelay
