name: glpk
