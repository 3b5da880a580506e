// An activation's formula, interpreted for a block of hidden units at a time. See activations.py.
#pragma once

#include <memory>

#include "functions.h"
#include "matrix.h"

// In the order of experts.py.
enum Operation : i64 {
  NUMBER, WHERE,
  NEG, EXP, EXPM1, LOG, LOG1P, SQRT, TANH, ERF, SIN, COS, FLOOR,
  PLUS, MINUS, TIMES, OVER, POW, MAXIMUM, MINIMUM, LT, LE, EQ,
};

struct Step {
  Operation operation;
  i64 operands[3];
  double number;
};

struct Formula {
  i64 parts, alternates, results[3], count;  // The results are the unit and its slopes.
  const Step* steps;
};

template <class Real> class Interpreter {
 public:
  static constexpr i64 BLOCK = 256;

  // Make room for the formula's values and a spare one, and write its numbers there once.
  void prepare(const Formula& formula) {
    if (values) return;
    values.reset(new Block[formula.parts + formula.count + 1]);
    for (i64 i = 0; i < formula.count; ++i)
      if (formula.steps[i].operation == NUMBER)
        std::fill_n(value(formula.parts + i), BLOCK, formula.steps[i].number);
  }

  Real* value(i64 index) const { return values[index].units; }
  Real* spare(const Formula& formula) const { return value(formula.parts + formula.count); }

  // Take the first `count` units of the parts through every step.
  void run(const Formula& formula, i64 count) const {
    for (i64 i = 0; i < formula.count; ++i) {
      const auto [first, second, third] = formula.steps[i].operands;
      apply(formula.steps[i].operation, value(formula.parts + i), value(first), value(second),
            value(third), count);
    }
  }

 private:
  struct alignas(64) Block {
    Real units[BLOCK];
  };

  static void apply(Operation operation, Real* to, const Real* a, const Real* b, const Real* c,
                    i64 count) {
    using V = Register<Real>;
    const V zero = {}, one = zero + 1;
#define BY_REGISTER(name, result)                                              \
  case name:                                                                   \
    _Pragma("GCC unroll 4") for (i64 i = 0; i < count; i += WIDTH<Real>) {     \
      [[maybe_unused]] const V x = get(a + i), y = get(b + i), z = get(c + i); \
      set(to + i, result);                                                     \
    }                                                                          \
    return;
#define BY_UNIT(name, result)                       \
  case name:                                        \
    for (i64 i = 0; i < count; ++i) to[i] = result; \
    return;
    switch (operation) {
      case NUMBER: return;
      BY_REGISTER(WHERE, x != 0 ? y : z)
      BY_REGISTER(NEG, -x)
      BY_REGISTER(EXP, exp(x))
      BY_REGISTER(EXPM1, expm1(x))
      BY_REGISTER(LOG, log(x))
      BY_REGISTER(LOG1P, log1p(x))
      BY_REGISTER(TANH, tanh(x))
      BY_REGISTER(ERF, erf(x))
      BY_REGISTER(PLUS, x + y)
      BY_REGISTER(MINUS, x - y)
      BY_REGISTER(TIMES, x * y)
      BY_REGISTER(OVER, x / y)
      BY_REGISTER(MAXIMUM, ((x > y) | (x != x)) ? x : y)
      BY_REGISTER(MINIMUM, ((x < y) | (x != x)) ? x : y)
      BY_REGISTER(LT, x < y ? one : zero)
      BY_REGISTER(LE, x <= y ? one : zero)
      BY_REGISTER(EQ, x == y ? one : zero)
      BY_UNIT(SQRT, sqrt(a[i]))
      BY_UNIT(SIN, sin(a[i]))
      BY_UNIT(COS, cos(a[i]))
      BY_UNIT(FLOOR, floor(a[i]))
      BY_UNIT(POW, pow(a[i], b[i]))
    }
#undef BY_REGISTER
#undef BY_UNIT
  }

  std::unique_ptr<Block[]> values;
};
