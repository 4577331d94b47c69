//! Builds trees of bounded height from the grammar's flat lists of operands and operators.

use pest::iterators::{Pair, Pairs};

use super::interning::intern;
use super::{ParseError, Rule, check_attribute_count, check_name, literal};
use crate::limits::MAX_HEIGHT;
use crate::{Ad, BinaryOp, Expr, Function, Name, Node, Scope, Side, UnaryOp, Value};

type Token<'t> = Pair<'t, Rule>;
type Tokens<'t> = Pairs<'t, Rule>;
type ParseResult<T = Expr> = Result<T, ParseError>;

pub(super) struct Builder<'t> {
    text: &'t str,
    /// The offset of the last consumed token, at which errors are reported.
    offset: usize,
    depth: usize,
    max_height: usize,
}

impl<'t> Builder<'t> {
    pub(super) fn new(text: &'t str) -> Self {
        Self { text, offset: 0, depth: 0, max_height: MAX_HEIGHT }
    }

    /// Allows one extra level for the enclosing ad, so that its attributes can reach `MAX_HEIGHT`.
    pub(super) fn for_ad(text: &'t str) -> Self {
        Self { max_height: MAX_HEIGHT + 1, ..Self::new(text) }
    }

    /// Parses the next `expr` token.
    pub(super) fn next_expr(&mut self, tokens: &mut Tokens<'t>) -> ParseResult {
        let mut inner = self.take(tokens)?.into_inner();
        let expr = self.parse_conditional(&mut inner)?;
        match self.take_if(&mut inner, |_| Some(())) {
            None => Ok(expr),
            Some(()) => Err(self.error("this `:` has no `?`")),
        }
    }

    pub(super) fn parse_attribute(&mut self, tokens: &mut Tokens<'t>) -> ParseResult<(Name, Expr)> {
        let name = self.next_name(tokens)?;
        let _equals = self.take(tokens)?;
        Ok((name, self.next_expr(tokens)?))
    }

    fn parse_conditional(&mut self, tokens: &mut Tokens<'t>) -> ParseResult {
        self.depth += 1;
        self.check_height(self.depth - 1)?;
        let first = self.parse_binary(tokens, 0)?;
        let question = |token: Token<'t>| token.as_str().strip_prefix('?');
        let expr = match self.take_if(tokens, question) {
            None => Ok(first),
            Some(rest) => self.parse_branches(first, rest.is_empty(), tokens),
        };
        self.depth -= 1;
        expr
    }

    /// `a ? : b`, with no middle operand, is the elvis operator with the precedence of the conditional.
    fn parse_branches(&mut self, first: Expr, has_middle: bool, tokens: &mut Tokens<'t>) -> ParseResult {
        let question = self.offset;
        let second = self.parse_conditional(tokens)?;
        if !has_middle {
            return self.node(Node::Elvis(first, second));
        }
        if tokens.next().is_none() {
            return Err(ParseError::new(self.text, question, "this `?` has no `:`"));
        }
        let third = self.parse_conditional(tokens)?;
        self.node(Node::Conditional(first, second, third))
    }

    /// Parses operands joined by operators whose precedence is greater than `min_precedence`.
    fn parse_binary(&mut self, tokens: &mut Tokens<'t>, min_precedence: u8) -> ParseResult {
        let operator = |token: Token<'t>| BinaryOp::from_symbol(token.as_str());
        let mut left = self.parse_unary(tokens)?;
        while let Some(op) = self.take_if(tokens, |token| operator(token).filter(|op| op.precedence() > min_precedence))
        {
            let mut operands = vec![left, self.parse_binary(tokens, op.precedence())?];
            while op.is_logical() && self.take_if(tokens, |token| operator(token).filter(|&next| next == op)).is_some()
            {
                operands.push(self.parse_binary(tokens, op.precedence())?);
            }
            left = intern(Expr::chain(op, operands).expect("there are two operands or more"));
            self.check_height(left.height())?;
        }
        Ok(left)
    }

    fn parse_unary(&mut self, tokens: &mut Tokens<'t>) -> ParseResult {
        let prefix = |token: Token<'t>| UnaryOp::from_symbol(token.as_str());
        let prefixes: Vec<_> = std::iter::from_fn(|| self.take_if(tokens, prefix)).collect();
        let mut expr = self.parse_term(tokens)?;
        while self.take_rule(tokens, Rule::elvis).is_some() {
            let fallback = self.parse_term(tokens)?;
            expr = self.node(Node::Elvis(expr, fallback))?;
        }
        prefixes.into_iter().try_rfold(expr, |operand, op| match (op, operand) {
            (UnaryOp::Minus, Expr::Literal(Value::Int(int))) => Ok(int.wrapping_neg().into()),
            (UnaryOp::Minus, Expr::Literal(Value::Real(real))) => Ok((-real).into()),
            (_, operand) => self.node(Node::Unary(op, operand)),
        })
    }

    fn parse_term(&mut self, tokens: &mut Tokens<'t>) -> ParseResult {
        let primary = self.take(tokens)?;
        let mut expr = self.parse_primary(primary)?;
        loop {
            let node = if let Some(mut inner) = self.take_rule(tokens, Rule::select) {
                build_select(expr, self.next_name(&mut inner)?)
            } else if let Some(mut inner) = self.take_rule(tokens, Rule::index) {
                Node::Index(expr, self.next_expr(&mut inner)?)
            } else {
                return Ok(expr);
            };
            expr = self.node(node)?;
        }
    }

    fn parse_primary(&mut self, token: Token<'t>) -> ParseResult {
        let node = match token.as_rule() {
            Rule::number | Rule::keyword | Rule::string => return self.parse_literal(token).map(Expr::Literal),
            Rule::call => return self.parse_call(token.into_inner()),
            Rule::parens => self.next_expr(&mut token.into_inner()).map(Node::Parens),
            Rule::list => self.parse_members(token.into_inner()).map(Node::List),
            Rule::ad => self.parse_ad(token.into_inner()).map(Node::Ad),
            Rule::absolute => self
                .next_name(&mut token.into_inner())
                .map(|name| build_select(Expr::new(Node::Scope(Scope::Root)), name)),
            _ => self.parse_name(&token).map(|name| Scope::named(&name).map_or(Node::Attribute(name), Node::Scope)),
        };
        self.node(node?)
    }

    fn parse_literal(&self, token: Token<'t>) -> ParseResult<Value> {
        if let Some(value) = literal::parse_keyword(token.as_str()) {
            return Ok(value);
        }
        if token.as_rule() == Rule::number {
            return literal::parse_number(token.as_str()).map_err(|message| self.error(message));
        }
        let mut bytes = Vec::new();
        for piece in token.into_inner() {
            match piece.as_rule() {
                Rule::long_string => bytes.extend(strip_quotes(&piece).replace("\\\"", "\"").bytes()),
                _ => bytes.extend(literal::unescape(strip_quotes(&piece)).map_err(|message| self.error(message))?),
            }
        }
        Ok(Value::String(bytes.into()))
    }

    fn parse_call(&mut self, mut tokens: Tokens<'t>) -> ParseResult {
        let name = self.next_name(&mut tokens)?;
        let name = name.as_str();
        let arguments = self.parse_members(tokens)?;
        if let [Expr::Literal(argument)] = &*arguments
            && let Some(argument) = argument.as_str()
            && let Some(value) = literal::parse_call(name, argument).map_err(|message| self.error(message))?
        {
            return Ok(Expr::Literal(value));
        }
        self.node(Node::Call(Function::from(name), arguments))
    }

    fn parse_members(&mut self, mut tokens: Tokens<'t>) -> ParseResult<Box<[Expr]>> {
        let mut members = Vec::new();
        while tokens.peek().is_some() {
            members.push(self.next_expr(&mut tokens)?);
        }
        Ok(members.into())
    }

    fn parse_ad(&mut self, mut tokens: Tokens<'t>) -> ParseResult<Ad> {
        let mut attributes = Vec::new();
        while tokens.peek().is_some() {
            attributes.push(self.parse_attribute(&mut tokens)?);
            check_attribute_count(attributes.len()).map_err(|message| self.error(message))?;
        }
        Ok(attributes.into_iter().collect())
    }

    fn next_name(&mut self, tokens: &mut Tokens<'t>) -> ParseResult<Name> {
        let token = self.take(tokens)?;
        self.parse_name(&token)
    }

    fn parse_name(&self, token: &Token<'t>) -> ParseResult<Name> {
        if token.as_rule() == Rule::identifier {
            return check_name(token.as_str()).map_err(|message| self.error(message));
        }
        let bytes = literal::unescape(strip_quotes(token)).map_err(|message| self.error(message))?;
        let text = str::from_utf8(&bytes).map_err(|_| self.error("a name must be UTF-8"))?;
        check_name(text).map_err(|message| self.error(message))
    }

    fn node(&self, node: Node) -> ParseResult {
        let expr = intern(Expr::new(node));
        self.check_height(expr.height()).map(|()| expr)
    }

    fn check_height(&self, height: usize) -> ParseResult<()> {
        if height > self.max_height {
            Err(self.error(format!("operators are nested more than {MAX_HEIGHT} deep")))
        } else {
            Ok(())
        }
    }

    fn take(&mut self, tokens: &mut Tokens<'t>) -> ParseResult<Token<'t>> {
        self.take_if(tokens, Some).ok_or_else(|| self.error("expected a value"))
    }

    fn take_rule(&mut self, tokens: &mut Tokens<'t>, rule: Rule) -> Option<Tokens<'t>> {
        self.take_if(tokens, |token| (token.as_rule() == rule).then(|| token.into_inner()))
    }

    fn take_if<T>(&mut self, tokens: &mut Tokens<'t>, read: impl FnOnce(Token<'t>) -> Option<T>) -> Option<T> {
        let taken = read(tokens.peek()?)?;
        self.offset = tokens.next()?.as_span().start();
        Some(taken)
    }

    fn error(&self, message: impl Into<String>) -> ParseError {
        ParseError::new(self.text, self.offset, message)
    }
}

fn strip_quotes<'t>(token: &Token<'t>) -> &'t str {
    let text = token.as_str();
    &text[1..text.len() - 1]
}

fn build_select(ad: Expr, name: Name) -> Node {
    match (ad.node(), Scope::named(&name)) {
        (Some(Node::Scope(Scope::My)), None) => Node::Scoped(Side::My, name),
        (Some(Node::Scope(Scope::Target)), None) => Node::Scoped(Side::Target, name),
        _ => Node::Select(ad, name),
    }
}
