/* All that differs between instruction sets: a few sizes and operations. The rest is written in vector extensions.
 *
 * A panel of a matrix is WIDE vectors of outputs. A tile multiplies it with as many rows as the registers hold sums.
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

#if defined(AVX512)
#include <immintrin.h>
#define INSTRUCTION_SET "avx512"
enum { LANES = 16, WIDE = 2, FLOAT_TILE = 12, INTEGER_TILE = 6 };
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(AVX2)
#include <immintrin.h>
#define INSTRUCTION_SET "avx2"
enum { LANES = 8, WIDE = 2, FLOAT_TILE = 6, INTEGER_TILE = 6 };
#elif defined(NEON)
#include <arm_neon.h>
#define INSTRUCTION_SET "neon"
enum { LANES = 4, WIDE = 4, FLOAT_TILE = 6, INTEGER_TILE = 4 };
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#else
#define INSTRUCTION_SET "portable"
enum { LANES = 4, WIDE = 4, FLOAT_TILE = 2, INTEGER_TILE = 2 };
#define EVENS 0, 2, 4, 6
#define ODDS 1, 3, 5, 7
#endif

enum { PANEL = WIDE * LANES, LINE = 64 };

#define INLINE static inline __attribute__((always_inline))
#define ROLLED(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#ifdef __clang__
#define UNROLLED(...) _Pragma("unroll") for (__VA_ARGS__)
#else
#define UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#endif

#define VECTOR(type, lanes) type __attribute__((vector_size(sizeof(type) * (lanes)), aligned(1)))
typedef VECTOR(float, LANES) vec;
typedef VECTOR(int32_t, LANES) ivec;
typedef VECTOR(uint32_t, LANES) uvec;
typedef VECTOR(uint16_t, LANES) hvec;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return pieces_of(count, size) * size; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const void *from) { return *(const vec *)from; }
INLINE void store(void *to, vec x) { *(vec *)to = x; }
INLINE vec choose(ivec where, vec a, vec b) { return (vec)((where & (ivec)a) | (~where & (ivec)b)); }
INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7fffffff); }
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec nearest(vec x) { return (x + 12582912.0f) - 12582912.0f; } /* ties to even, for |x| < 2^22 */

/* The first `count` lanes, which may be any number. The others load as zeros. */
INLINE vec load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec x = {0};
    if (count > 0) memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store_some(float *to, vec x, int64_t count) {
    if (count >= LANES) store(to, x);
    else if (count > 0) memcpy(to, &x, count * sizeof(float));
}

/* fused(a, b, c) is a * b + c. larger(a, b) is b if either is NaN. Halves are fp16. */
#if defined(AVX512)
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec from_half(hvec x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE hvec to_half(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AVX2)
INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec from_half(hvec x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE hvec to_half(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(NEON)
INLINE vec fused(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec from_half(hvec x) { return (vec)vcvt_f32_f16((float16x4_t)x); }
INLINE hvec to_half(vec x) { return (hvec)vcvt_f16_f32((float32x4_t)x); }
#else
INLINE vec fused(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE vec from_half(hvec x) {
    const uvec bits = __builtin_convertvector(x, uvec), rest = (bits & 0x7fff) << 13;
    const uvec special = (uvec)(rest >= 0x0f800000) & 0x7f800000;
    return (vec)((uvec)((vec)rest * 0x1p112f) | special | (bits & 0x8000) << 16);
}

/* Adding 2^13 times the value's own power of two leaves its last 10 bits of precision in the sum's lowest bits. */
INLINE hvec to_half(vec x) {
    const vec power = larger((vec)((uvec)x & 0x7f800000), splat(0x1p-14f));
    const uvec steps = (uvec)(magnitude(x) + power * 0x1p13f) & 0xfff;
    const uvec finite = ((uvec)power >> 13) - (113 << 10) + steps, special = 0x7c00 | ((uvec)(x != x) & 0x200);
    const uvec bits = (uvec)choose(magnitude(x) < 65520.0f, (vec)finite, (vec)special);
    return __builtin_convertvector(bits | ((uvec)x >> 16 & 0x8000), hvec);
}
#endif

INLINE vec smaller(vec a, vec b) { return -larger(-a, -b); }
INLINE vec clamp(vec x, float low, float high) { return larger(splat(low), smaller(splat(high), x)); }

/* Lane i of the result is the sum of x[i]'s lanes. */
#if defined(AVX2)
INLINE vec sum_each(vec x[LANES]) {
    const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}
#else
#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (ivec){lanes})
#endif
INLINE vec sum_each(vec x[LANES]) {
    UNROLLED (int i = 0; i < LANES - 1; i++) { /* a tree, whose inner nodes reuse the places of its leaves */
        const vec a = x[2 * i % LANES], b = x[(2 * i + 1) % LANES];
        x[i] = SHUFFLE(a, b, EVENS) + SHUFFLE(a, b, ODDS);
    }
    return x[LANES - 2];
}
#endif

INLINE float sum_lanes(vec x) {
    UNROLLED (int half = LANES / 2; half; half /= 2)
        UNROLLED (int i = 0; i < half; i++) x[i] += x[i + half];
    return x[0];
}

INLINE float largest_lane(vec x) {
#if defined(AVX512)
    return _mm512_reduce_max_ps(x);
#else
    float top = x[0];
    UNROLLED (int i = 1; i < LANES; i++) top = x[i] > top ? x[i] : top;
    return top;
#endif
}

/* To fp32 accuracy: x = n ln 2 + r, a Taylor series in r, and n added to the exponent. NaN stays NaN. */
INLINE vec exponential(vec x) {
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    x = clamp(x, -87, 87);
    const vec biased = fused(x, splat(1.44269504f), splat(12582912.0f + 127)), n = biased - (12582912.0f + 127);
    const vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    vec sum = splat(1.0f / 5040);
    UNROLLED (int i = 0; i < 7; i++) sum = fused(sum, r, splat(terms[i]));
    return sum * (vec)((uvec)biased << 23);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

/* Integer products. Each lane adds the dot product of four bytes of `w` and four signed bytes of `x`, from -127 up.
 *
 * dot8 takes signed weights, and counts each DOT8_OFFSET higher than it is. dot4 takes weights from 0 to 15. It may
 * keep its sums in 16 bits, which holds eight steps; `widen4` then gives them in 32.
 */
#if defined(AVX512) && defined(__AVX512VNNI__)
#define DOT_UNSIGNED(sums, w, x) (ivec) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(w), (__m512i)(x))
#elif defined(AVX2) && defined(__AVXVNNI__)
#define DOT_UNSIGNED(sums, w, x) (ivec) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(w), (__m256i)(x))
#endif

#if defined(DOT_UNSIGNED)
#define EACH_DOT ROLLED /* unrolled, the sums are reordered, and spill */
enum { DOT8_OFFSET = 128 };
INLINE ivec dot8(ivec sums, uvec w, uvec x) { return DOT_UNSIGNED(sums, w ^ 0x80808080, x); }
INLINE ivec dot4(ivec sums, uvec w, uvec x) { return DOT_UNSIGNED(sums, w, x); }
INLINE ivec widen4(ivec sums) { return sums; }
#elif defined(AVX512) || defined(AVX2)
#if defined(AVX512)
typedef __m512i Bytes;
#define X86(name) _mm512_##name
INLINE Bytes signed_as(Bytes x, Bytes w) { return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), (Bytes){0}, x); }
#else
typedef __m256i Bytes;
#define X86(name) _mm256_##name
INLINE Bytes signed_as(Bytes x, Bytes w) { return _mm256_sign_epi8(x, w); }
#endif
#define EACH_DOT UNROLLED
enum { DOT8_OFFSET = 0 };

/* Hides a sum from the compiler, which would otherwise reorder the additions, and run out of registers. */
INLINE ivec pinned(ivec sums) {
    __asm__ volatile("" : "+v"(sums));
    return sums;
}

INLINE ivec widen4(ivec sums) { return (ivec)X86(madd_epi16)((Bytes)sums, X86(set1_epi16)(1)); }

INLINE ivec dot4(ivec sums, uvec w, uvec x) {
    return pinned((ivec)X86(add_epi16)((Bytes)sums, X86(maddubs_epi16)((Bytes)w, (Bytes)x)));
}

/* With an offset, two products could overflow their 16 bits. So the weights' signs move to the inputs. */
INLINE ivec dot8(ivec sums, uvec w, uvec x) {
    return pinned(sums + widen4((ivec)X86(maddubs_epi16)(X86(abs_epi8)((Bytes)w), signed_as((Bytes)x, (Bytes)w))));
}
#else
#define EACH_DOT ROLLED
enum { DOT8_OFFSET = 0 };
INLINE ivec dot8(ivec sums, uvec w, uvec x) {
#if defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)w, (int8x16_t)x);
#else
    typedef VECTOR(int16_t, 2 * LANES) svec;
    typedef VECTOR(uint16_t, 2 * LANES) usvec;
    const svec even = ((svec)((usvec)w << 8) >> 8) * ((svec)((usvec)x << 8) >> 8);
    const ivec pairs = (ivec)(even + ((svec)w >> 8) * ((svec)x >> 8));
    return sums + ((ivec)((uvec)pairs << 16) >> 16) + (pairs >> 16);
#endif
}
INLINE ivec dot4(ivec sums, uvec w, uvec x) { return dot8(sums, w, x); }
INLINE ivec widen4(ivec sums) { return sums; }
#endif
