/* Vectors, and all that differs between instruction sets: a few sizes and operations.
 *
 * The rest of the engine is written in the vector extensions of gcc and clang, where an operator works on each lane.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(PORTABLE)
#elif defined(__AVX512F__) && defined(__AVX512BW__)
#define AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define AVX2
#elif defined(__aarch64__) && defined(__ARM_NEON)
#define NEON
#endif

/* LANES is the number of floats in a vector. A product computes PANEL_VECTORS vectors of outputs at a time, for as
 * many rows as the registers can hold sums: FLOAT_TILE_ROWS if the weights are floats, and a batch for integers,
 * which `tile.h` explains. Attention likewise works on TILE_QUERIES queries at a time. */
#if defined(AVX512)
#include <immintrin.h>
#define INSTRUCTION_SET "avx512"
enum { LANES = 16, PANEL_VECTORS = 2, FLOAT_TILE_ROWS = 12, LONE_BATCH_ROWS = 8, BATCH_ROWS = 4, TILE_QUERIES = 4 };
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(AVX2)
#include <immintrin.h>
#define INSTRUCTION_SET "avx2"
enum { LANES = 8, PANEL_VECTORS = 2, FLOAT_TILE_ROWS = 6, LONE_BATCH_ROWS = 6, BATCH_ROWS = 4, TILE_QUERIES = 2 };
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#elif defined(NEON)
#include <arm_neon.h>
#define INSTRUCTION_SET "neon"
enum { LANES = 4, PANEL_VECTORS = 4, FLOAT_TILE_ROWS = 6, LONE_BATCH_ROWS = 4, BATCH_ROWS = 4, TILE_QUERIES = 2 };
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#else
#define INSTRUCTION_SET "portable"
enum { LANES = 4, PANEL_VECTORS = 4, FLOAT_TILE_ROWS = 2, LONE_BATCH_ROWS = 2, BATCH_ROWS = 2, TILE_QUERIES = 2 };
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

enum {
    PANEL_WIDTH = PANEL_VECTORS * LANES, /* The number of a matrix's rows that a product works on together. */
    CACHE_LINE = 64,
};

/* A function that is always inlined is compiled anew for each constant argument, such as a format. */
#define INLINE static inline __attribute__((always_inline))

/* These are `for` loops. An array that only unrolled loops index can live in registers. */
#define ROLLED(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#ifdef __clang__
#define UNROLLED(...) _Pragma("unroll") for (__VA_ARGS__)
#else
#define UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#endif

/* A cast between vectors of one size keeps their bits. */
#define VECTOR(type, lanes) type __attribute__((vector_size(sizeof(type) * (lanes)), aligned(1)))
typedef VECTOR(float, LANES) vec;
typedef VECTOR(int32_t, LANES) ivec;
typedef VECTOR(uint32_t, LANES) uvec;
typedef VECTOR(uint16_t, LANES) hvec;

/* ---- Sizes ---- */

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return ceil_div(count, size) * size; }

/* ---- Floats ---- */

/* A vector with `x` in every lane. */
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const void *from) { return *(const vec *)from; }
INLINE void store(void *to, vec x) { *(vec *)to = x; }
INLINE vec vec_abs(vec x) { return (vec)((uvec)x & 0x7fffffff); }
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }

/* Load a vector that has several uses. Left to itself, gcc would read it from memory again for each. */
INLINE vec load_once(const void *from) {
    vec x = load(from);
#if defined(AVX512) || defined(AVX2)
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* Take `a` in the lanes where a comparison holds, and `b` in the others. */
INLINE vec blend(ivec holds, vec a, vec b) { return (vec)((holds & (ivec)a) | (~holds & (ivec)b)); }

/* Floats near 1.5 * 2^23 have no fraction. So adding that to any |x| < 2^22 rounds x to an integer, with ties to even,
 * and leaves the integer in the sum's lowest bits. */
#define ROUNDING_BIAS 12582912.0f
INLINE vec round_to_nearest(vec x) { return (x + ROUNDING_BIAS) - ROUNDING_BIAS; }

/* Load the first `count` lanes, and zeros for the others. `count` may be any number. */
INLINE vec load_partial(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec x = {0};
    if (count > 0) memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store_partial(float *to, vec x, int64_t count) {
    if (count >= LANES) store(to, x);
    else if (count > 0) memcpy(to, &x, count * sizeof(float));
}

/* multiply_add(a, b, c) is a * b + c, and vec_max(a, b) is b if either is NaN. */
#if defined(AVX512)
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec from_fp16(hvec x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE hvec to_fp16(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AVX2)
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec from_fp16(hvec x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE hvec to_fp16(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(NEON)
INLINE vec multiply_add(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec vec_max(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec from_fp16(hvec x) { return (vec)vcvt_f32_f16((float16x4_t)x); }
INLINE hvec to_fp16(vec x) { return (hvec)vcvt_f16_f32((float32x4_t)x); }
#else
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_max(vec a, vec b) { return blend(a > b, a, b); }

INLINE vec from_fp16(hvec x) {
    const uvec bits = __builtin_convertvector(x, uvec);
    /* Move the exponent and the fraction to their places in fp32. A product then corrects the exponent's bias. */
    const uvec magnitude = (bits & 0x7fff) << 13;
    const uvec infinite_or_nan = (uvec)(magnitude >= 0x0f800000) & 0x7f800000;
    const uvec sign = (bits & 0x8000) << 16;
    return (vec)((uvec)((vec)magnitude * 0x1p112f) | infinite_or_nan | sign);
}

INLINE hvec to_fp16(vec x) {
    /* Adding 2^13 times the value's own power of two rounds it to fp16's precision, in the sum's lowest bits. */
    const vec power = vec_max((vec)((uvec)x & 0x7f800000), splat(0x1p-14f));
    const uvec significand = (uvec)(vec_abs(x) + power * 0x1p13f) & 0xfff;
    const uvec finite = ((uvec)power >> 13) - (113 << 10) + significand;
    const uvec infinite_or_nan = 0x7c00 | ((uvec)(x != x) & 0x200);
    const uvec magnitude = (uvec)blend(vec_abs(x) < 65520.0f, (vec)finite, (vec)infinite_or_nan);
    const uvec sign = (uvec)x >> 16 & 0x8000;
    return __builtin_convertvector(magnitude | sign, hvec);
}
#endif

/* These widen unsigned halves and signed bytes, and store each lane's lowest byte. gcc's own ways are slow on x86. */
#if defined(AVX512)
INLINE uvec widen_halves(hvec x) { return (uvec)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE ivec widen_bytes(const void *from) { return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_low_bytes(void *to, uvec x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
#elif defined(AVX2)
INLINE uvec widen_halves(hvec x) { return (uvec)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE ivec widen_bytes(const void *from) { return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE void store_low_bytes(void *to, uvec x) {
    const __m256i quads = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1)));
}
#else
typedef VECTOR(int8_t, LANES) LowBytes;
INLINE uvec widen_halves(hvec x) { return __builtin_convertvector(x, uvec); }
INLINE ivec widen_bytes(const void *from) { return __builtin_convertvector(*(const LowBytes *)from, ivec); }
INLINE void store_low_bytes(void *to, uvec x) { *(LowBytes *)to = __builtin_convertvector(x, LowBytes); }
#endif

/* Copy each lane's lowest byte to its other three, which must be zeros. */
INLINE uvec in_all_bytes(uvec x) {
#if defined(AVX512)
    return (uvec)_mm512_shuffle_epi8((__m512i)x, _mm512_set4_epi32(0x0c0c0c0c, 0x08080808, 0x04040404, 0));
#else
    return x * 0x01010101;
#endif
}

enum { LARGEST_FP16 = 65504 };

INLINE vec vec_min(vec a, vec b) { return -vec_max(-a, -b); }
INLINE vec clamp(vec x, float low, float high) { return vec_max(splat(low), vec_min(splat(high), x)); }

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (ivec){lanes})
#endif

typedef enum { SUM, MAXIMUM } Reduction;

/* Lane i of the result is the sum or the maximum of the lanes of x[i]. This overwrites `x`. */
INLINE vec reduce_each(Reduction reduction, vec x[LANES]) {
    /* The operations form a binary tree, whose inner nodes reuse the places of its leaves. */
    UNROLLED (int i = 0; i < LANES - 1; i++) {
        const vec left = x[2 * i % LANES];
        const vec right = x[(2 * i + 1) % LANES];
        const vec even = SHUFFLE(left, right, EVEN_LANES);
        const vec odd = SHUFFLE(left, right, ODD_LANES);
        x[i] = reduction == SUM ? even + odd : vec_max(even, odd);
    }
    return x[LANES - 2];
}

INLINE vec sum_each(vec x[LANES]) {
#if defined(AVX2)
    const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#else
    return reduce_each(SUM, x);
#endif
}

INLINE float sum_lanes(vec x) {
    /* The upper half is added to the lower until one lane is left. Single lanes would go through memory. */
    VECTOR(float, 4) quads[LANES / 4];
    memcpy(quads, &x, sizeof x);
    UNROLLED (int half = LANES / 8; half; half /= 2)
        UNROLLED (int i = 0; i < half; i++) quads[i] += quads[i + half];
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

INLINE float largest_lane(vec x) {
#if defined(AVX512)
    return _mm512_reduce_max_ps(x);
#else
    float largest = x[0];
    UNROLLED (int i = 1; i < LANES; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
#endif
}

/* e^x to fp32's accuracy, for x clamped to where the result is a normal float. A NaN stays a NaN. */
INLINE vec exponential(vec x) {
    static const float taylor_terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    x = clamp(x, -87, 87);
    /* Split x into n ln 2 + rest. The lowest bits of `biased` are n + 127, which is the exponent field of 2^n. */
    const vec biased = multiply_add(x, splat(1.44269504f), splat(ROUNDING_BIAS + 127));
    const vec n = biased - (ROUNDING_BIAS + 127);
    /* ln 2 is subtracted in two parts, of which the first is exact. */
    const vec rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    /* The result is e^rest, by its Taylor series, times 2^n. */
    vec sum = splat(1.0f / 5040);
    UNROLLED (int i = 0; i < 7; i++) sum = multiply_add(sum, rest, splat(taylor_terms[i]));
    return sum * (vec)((uvec)biased << 23);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE vec silu(vec x) { return x / (1.0f + exponential(-x)); }

/* ---- Integer dot products ----
 *
 * Each lane adds to its sum the dot product of four bytes of `weights` and four bytes of `inputs`. The inputs are
 * signed, from -127 up.
 *
 * - `dot_bytes` takes signed weights, and counts each as DOT_BYTES_OFFSET higher than it is.
 * - `dot_codes` takes weights from 0 to 127. With SHORT_SUMS, a lane has two sums of 16 bits, one for each pair of its
 *   bytes. They may wrap around on the way, but their final values must fit. `widen_sums` then adds the two.
 */
#if defined(AVX512) && defined(__AVX512VNNI__)
#define VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs)
#elif defined(AVX2) && defined(__AVXVNNI__)
#define VNNI "%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs)
#endif

#if defined(VNNI)
enum { DOT_BYTES_OFFSET = 128, SHORT_SUMS = 0 };

/* Around this instruction's intrinsic, gcc copies the sums and runs out of registers. */
INLINE ivec dot_codes(ivec sums, uvec weights, uvec inputs) {
    __asm__ volatile(VNNI);
    return sums;
}

/* VNNI multiplies unsigned with signed bytes. Flipping a weight's top bit adds 128, which makes it unsigned. */
INLINE ivec dot_bytes(ivec sums, uvec weights, uvec inputs) { return dot_codes(sums, weights ^ 0x80808080, inputs); }
INLINE ivec widen_sums(ivec sums) { return sums; }

#elif defined(AVX512) || defined(AVX2)
/* Without VNNI, `maddubs` multiplies unsigned with signed bytes, and adds neighbouring products in 16 bits. */
#if defined(AVX512)
typedef __m512i Bytes;
#define X86(name) _mm512_##name
INLINE Bytes apply_signs(Bytes x, Bytes signs) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), (Bytes){0}, x);
}
#else
typedef __m256i Bytes;
#define X86(name) _mm256_##name
INLINE Bytes apply_signs(Bytes x, Bytes signs) { return _mm256_sign_epi8(x, signs); }
#endif
enum { DOT_BYTES_OFFSET = 0, SHORT_SUMS = 1 };

/* Hide a sum from the compiler, which would otherwise reorder the additions and run out of registers. */
INLINE ivec pinned(ivec sums) {
    __asm__ volatile("" : "+v"(sums));
    return sums;
}

INLINE ivec widen_sums(ivec sums) { return (ivec)X86(madd_epi16)((Bytes)sums, X86(set1_epi16)(1)); }

INLINE ivec dot_codes(ivec sums, uvec weights, uvec inputs) {
    const Bytes pair_sums = X86(maddubs_epi16)((Bytes)weights, (Bytes)inputs);
    return pinned((ivec)X86(add_epi16)((Bytes)sums, pair_sums));
}

/* With an offset, two products could overflow their 16 bits. So the weights' signs move to the inputs instead. */
INLINE ivec dot_bytes(ivec sums, uvec weights, uvec inputs) {
    const Bytes signed_inputs = apply_signs((Bytes)inputs, (Bytes)weights);
    const Bytes pair_sums = X86(maddubs_epi16)(X86(abs_epi8)((Bytes)weights), signed_inputs);
    return pinned(sums + widen_sums((ivec)pair_sums));
}

#else
enum { DOT_BYTES_OFFSET = 0, SHORT_SUMS = 0 };
INLINE ivec dot_bytes(ivec sums, uvec weights, uvec inputs) {
#if defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#else
    /* Shifts widen the even and the odd bytes to 16 bits, and then the sums of their products to 32. */
    typedef VECTOR(int16_t, 2 * LANES) Shorts;
    typedef VECTOR(uint16_t, 2 * LANES) UnsignedShorts;
    const Shorts even = ((Shorts)((UnsignedShorts)weights << 8) >> 8) * ((Shorts)((UnsignedShorts)inputs << 8) >> 8);
    const Shorts odd = ((Shorts)weights >> 8) * ((Shorts)inputs >> 8);
    const ivec pair_sums = (ivec)(even + odd);
    return sums + ((ivec)((uvec)pair_sums << 16) >> 16) + (pair_sums >> 16);
#endif
}
INLINE ivec dot_codes(ivec sums, uvec weights, uvec inputs) { return dot_bytes(sums, weights, inputs); }
INLINE ivec widen_sums(ivec sums) { return sums; }
#endif
