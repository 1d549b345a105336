#include "common/text/pipeline/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <span>

#include "common/base/check.h"
#include "common/base/utf8.h"

namespace kvrelay {
namespace {

constexpr CodePointRange kWhitespace[] = {
    {0x9, 0xD},       {0x20, 0x20},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
    {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};

// Word characters outside the usual categories: the two joiners and the enclosed Latin letters.
constexpr CodePointRange kOtherWordCharacters[] = {
    {0x200C, 0x200D}, {0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}};

// New in Unicode 15 and 16, by general category.
constexpr CodePointRange kRecentLu[] = {
    {0x1C89, 0x1C89}, {0xA7CB, 0xA7CC}, {0xA7DA, 0xA7DA}, {0xA7DC, 0xA7DC}, {0x10D50, 0x10D65}};
constexpr CodePointRange kRecentLl[] = {
    {0x1C8A, 0x1C8A}, {0xA7CD, 0xA7CD}, {0xA7DB, 0xA7DB}, {0x10D70, 0x10D85}, {0x1DF25, 0x1DF2A}};
constexpr CodePointRange kRecentLm[] = {{0x10D4E, 0x10D4E}, {0x10D6F, 0x10D6F}, {0x16D40, 0x16D42},
                                        {0x16D6B, 0x16D6C}, {0x1E030, 0x1E06D}, {0x1E4EB, 0x1E4EB}};
constexpr CodePointRange kRecentLo[] = {
    {0x105C0, 0x105F3}, {0x10D4A, 0x10D4D}, {0x10D4F, 0x10D4F}, {0x10EC2, 0x10EC4},
    {0x1123F, 0x11240}, {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E},
    {0x11390, 0x113B5}, {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3},
    {0x11BC0, 0x11BE0}, {0x11F02, 0x11F02}, {0x11F04, 0x11F10}, {0x11F12, 0x11F33},
    {0x1342F, 0x1342F}, {0x13441, 0x13446}, {0x13460, 0x143FA}, {0x16100, 0x1611D},
    {0x16D43, 0x16D6A}, {0x18CFF, 0x18CFF}, {0x1B132, 0x1B132}, {0x1B155, 0x1B155},
    {0x1E4D0, 0x1E4EA}, {0x1E5D0, 0x1E5ED}, {0x1E5F0, 0x1E5F0}, {0x2B739, 0x2B739},
    {0x2EBF0, 0x2EE5D}, {0x31350, 0x323AF}};
constexpr CodePointRange kRecentM[] = {
    {0x897, 0x897},     {0xCF3, 0xCF3},     {0xECE, 0xECE},     {0x10D69, 0x10D6D},
    {0x10EFC, 0x10EFF}, {0x11241, 0x11241}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2},
    {0x113C5, 0x113C5}, {0x113C7, 0x113CA}, {0x113CC, 0x113D0}, {0x113D2, 0x113D2},
    {0x113E1, 0x113E2}, {0x11F00, 0x11F01}, {0x11F03, 0x11F03}, {0x11F34, 0x11F3A},
    {0x11F3E, 0x11F42}, {0x11F5A, 0x11F5A}, {0x13440, 0x13440}, {0x13447, 0x13455},
    {0x1611E, 0x1612F}, {0x1E08F, 0x1E08F}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF}};
constexpr CodePointRange kRecentNd[] = {{0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9},
                                        {0x11F50, 0x11F59}, {0x16130, 0x16139}, {0x16D70, 0x16D79},
                                        {0x1CCF0, 0x1CCF9}, {0x1E4F0, 0x1E4F9}, {0x1E5F1, 0x1E5FA}};
constexpr CodePointRange kRecentNo[] = {{0x1D2C0, 0x1D2D3}};
constexpr CodePointRange kRecentP[] = {{0x1B4E, 0x1B4F},   {0x1B7F, 0x1B7F},   {0x10D6E, 0x10D6E},
                                       {0x113D4, 0x113D5}, {0x113D7, 0x113D8}, {0x11B00, 0x11B09},
                                       {0x11BE1, 0x11BE1}, {0x11F43, 0x11F4F}, {0x16D6D, 0x16D6F},
                                       {0x1E5FF, 0x1E5FF}};
constexpr CodePointRange kRecentS[] = {
    {0x2427, 0x2429},   {0x2FFC, 0x2FFF},   {0x31E4, 0x31E5},   {0x31EF, 0x31EF},
    {0x10D8E, 0x10D8F}, {0x1CC00, 0x1CCEF}, {0x1CD00, 0x1CEB3}, {0x1F6DC, 0x1F6DC},
    {0x1F774, 0x1F776}, {0x1F77B, 0x1F77F}, {0x1F7D9, 0x1F7D9}, {0x1F8B2, 0x1F8BB},
    {0x1F8C0, 0x1F8C1}, {0x1FA75, 0x1FA77}, {0x1FA87, 0x1FA89}, {0x1FA8F, 0x1FA8F},
    {0x1FAAD, 0x1FAAF}, {0x1FABB, 0x1FABF}, {0x1FAC6, 0x1FAC6}, {0x1FACE, 0x1FACF},
    {0x1FADA, 0x1FADC}, {0x1FADF, 0x1FADF}, {0x1FAE8, 0x1FAE9}, {0x1FAF7, 0x1FAF8},
    {0x1FBCB, 0x1FBEF}};

struct Category {
  std::string_view name;
  std::span<const CodePointRange> recent_members;
};

constexpr Category kCategories[] = {{"Lu", kRecentLu}, {"Ll", kRecentLl}, {"Lm", kRecentLm},
                                    {"Lo", kRecentLo}, {"M", kRecentM},   {"Nd", kRecentNd},
                                    {"No", kRecentNo}, {"P", kRecentP},   {"S", kRecentS}};

// Characters that gained a combining class or a composition after Unicode 9. Hugging Face's
// normaliser has older tables, so it neither moves nor composes them.
constexpr CodePointRange kUnknownToNfc[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},
    {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x10D24, 0x10D27},
    {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
    {0x11930, 0x11930}, {0x11938, 0x11938}, {0x1193D, 0x1193E}, {0x11943, 0x11943},
    {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99},
    {0x11D42, 0x11D42}, {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42},
    {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE},
    {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF}};

// It composes with nothing, but utf8proc 2.8 drops it after a Hangul syllable.
constexpr char32_t kHangulVowelOYae = 0x11A7;

// `ranges` must be sorted.
bool Contains(std::span<const CodePointRange> ranges, char32_t code_point) {
  for (const CodePointRange& range : ranges) {
    if (code_point <= range.last) return code_point >= range.first;
  }
  return false;
}

int CombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

void AppendDecomposition(char32_t code_point, std::vector<int32_t>& decomposed) {
  int32_t parts[4];  // No canonical decomposition is longer.
  const auto num_parts =
      utf8proc_decompose_char(code_point, parts, std::size(parts), UTF8PROC_DECOMPOSE, nullptr);
  KVRELAY_CHECK(num_parts >= 0 && num_parts <= std::ssize(parts));
  decomposed.insert(decomposed.end(), parts, parts + num_parts);
}

// utf8proc can do this too, but takes quadratic time over a long run of marks.
void SortMarks(std::vector<int32_t>& decomposed) {
  const auto is_starter = [](int32_t code_point) { return CombiningClass(code_point) == 0; };
  for (auto run = decomposed.begin(); run != decomposed.end();) {
    run = std::find_if_not(run, decomposed.end(), is_starter);
    const auto end = std::find_if(run, decomposed.end(), is_starter);
    std::stable_sort(run, end,
                     [](int32_t a, int32_t b) { return CombiningClass(a) < CombiningClass(b); });
    run = end;
  }
}

// Composes `decomposed` onto the end of `text`, and empties it.
void MoveComposed(std::vector<int32_t>& decomposed, std::string& text) {
  SortMarks(decomposed);
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  decomposed.resize(utf8proc_normalize_utf32(decomposed.data(), decomposed.size(), options));
  for (const int32_t code_point : decomposed) text += ToUtf8(code_point);
  decomposed.clear();
}

}  // namespace

bool IsWhitespace(char32_t code_point) { return Contains(kWhitespace, code_point); }

bool IsWordCharacter(char32_t code_point) {
  const std::string_view category = utf8proc_category_string(code_point);
  if (category[0] == 'L' || category[0] == 'M') return true;
  if (category == "Nd" || category == "Nl" || category == "Pc") return true;
  const std::span<const CodePointRange> others[] = {
      kOtherWordCharacters, kRecentLu, kRecentLl, kRecentLm, kRecentLo, kRecentM, kRecentNd};
  return std::any_of(std::begin(others), std::end(others),
                     [&](const auto& ranges) { return Contains(ranges, code_point); });
}

std::vector<CodePointRange> RecentMembersOf(std::string_view category) {
  std::vector<CodePointRange> ranges;
  for (const auto& [name, members] : kCategories) {
    if (name.starts_with(category)) ranges.insert(ranges.end(), members.begin(), members.end());
  }
  return ranges;
}

std::string ToNfc(std::string_view text) {
  if (std::all_of(text.begin(), text.end(), [](uint8_t byte) { return byte < 0x80; })) {
    return std::string(text);
  }
  std::string normalized;
  std::vector<int32_t> decomposed;
  while (!text.empty()) {
    const std::string_view character = FirstCharacter(text);
    const char32_t code_point = CodePointOf(character);
    if (code_point == kHangulVowelOYae || Contains(kUnknownToNfc, code_point)) {
      MoveComposed(decomposed, normalized);
      normalized += character;
    } else {
      AppendDecomposition(code_point, decomposed);
    }
    text.remove_prefix(character.size());
  }
  MoveComposed(decomposed, normalized);
  return normalized;
}

}  // namespace kvrelay
