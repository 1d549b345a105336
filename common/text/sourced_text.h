#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace kvrelay {

// Who wrote a part of a prompt, from the most trusted to the least.
enum class Source {
  kTemplate,  // The model's own files.
  kAnswer,    // The text of an earlier answer, which the client has sent back.
  kClient,    // Anything else in a request.
};

// Text that records the Source of each of its bytes.
class SourcedText {
 public:
  struct Span {
    size_t begin;
    size_t end;
    Source source;
  };

  void Append(std::string_view text, Source source);

  // Returns the text from `offset` on.
  SourcedText From(size_t offset) const;

  // Returns the text up to `offset`.
  SourcedText Before(size_t offset) const;

  // The least trusted source of the bytes from `begin` up to `end`.
  Source SourceOf(size_t begin, size_t end) const;

  const std::string& text() const { return text_; }

  // The spans are in order, and none is empty. Bytes outside them are the template's.
  const std::vector<Span>& spans() const { return spans_; }

 private:
  std::vector<Span>::const_iterator FirstSpanEndingAfter(size_t offset) const;

  std::string text_;
  std::vector<Span> spans_;
};

}  // namespace kvrelay
