//! A stage's plan as bytes: datafusion-proto, and the operators that it has no form for.

use std::sync::Arc;

use arrow::{
    compute::SortOptions,
    datatypes::{FieldRef, SchemaRef},
};
use bytes::Bytes;
use datafusion::{
    common::{
        internal_datafusion_err, not_impl_err,
        tree_node::{Transformed, TreeNode},
    },
    error::Result,
    execution::TaskContext,
    logical_expr::ScalarUDF,
    physical_expr::{
        AcrossPartitions, ConstExpr, EquivalenceProperties, PhysicalExpr, PhysicalSortExpr,
        expressions::col, scalar_subquery::ScalarSubqueryExpr,
    },
    physical_plan::{
        ExecutionPlan, ExecutionPlanProperties, projection::ProjectionExec,
        recursive_query::RecursiveQueryExec, work_table::WorkTableExec,
    },
};
use datafusion_proto::{
    bytes::{
        physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
    },
    physical_plan::{
        PhysicalExtensionCodec, PhysicalProtoConverterExtension, from_proto::parse_physical_expr,
        to_proto::serialize_physical_expr,
    },
    protobuf::PhysicalExprNode,
};
use dunlin_gossip::codec;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{
    Plan,
    leaf::{Leaf, Source},
    partitions,
};
use crate::{
    host::Host,
    ipc,
    user::{ApplyExec, Declaration, Step, UserFunction},
    vertex::Inputs,
};

type Expr = Arc<dyn PhysicalExpr>;

pub fn encode(plan: Plan) -> Result<Bytes> {
    physical_plan_to_bytes_with_extension_codec(plan, &Codec(None))
}

pub fn decode(bytes: &[u8], task: &TaskContext) -> Result<Plan> {
    physical_plan_from_bytes_with_extension_codec(
        bytes,
        task,
        &Codec(Some(Inputs::of(task)?.host.clone())),
    )
}

#[derive(Serialize, Deserialize)]
enum Operator {
    Leaf {
        source: Source,
        partitions: usize,
        known: Known,
    },
    Apply(Step),
    RecursiveQuery {
        name: String,
        is_distinct: bool,
    },
    /// Of all its columns: see [`with_whole_work_table`].
    WorkTable {
        name: String,
    },
}

/// What the planner knew of a leaf's rows. A decoded operator works out anew how to run, and if
/// it knew less it might not keep an order for whose sake a sort was left out.
#[derive(Serialize, Deserialize)]
struct Known {
    /// Each expression with whether it descends, and whether its NULLs come first.
    orderings: Vec<Vec<(Vec<u8>, bool, bool)>>,
    equal: Vec<Vec<Vec<u8>>>,
    /// Each with whether it is the same in all partitions.
    constant: Vec<(Vec<u8>, bool)>,
}

impl Known {
    fn of(known: &EquivalenceProperties) -> Self {
        let encode = |expr: &Expr| {
            let has_subquery = expr.exists(|part| Ok(part.is::<ScalarSubqueryExpr>())).ok()?;
            Some(
                serialize_physical_expr(expr, &Codec(None))
                    .ok()
                    .filter(|_| !has_subquery)?
                    .encode_to_vec(),
            )
        };
        let sort = |PhysicalSortExpr { expr, options }: &_| {
            Some((encode(expr)?, options.descending, options.nulls_first))
        };
        let constant = |ConstExpr { expr, across_partitions }| {
            Some((encode(&expr)?, across_partitions != AcrossPartitions::Heterogeneous))
        };
        Self {
            orderings: known
                .oeq_class()
                .iter()
                .map(|ordering| ordering.iter().map_while(sort).collect())
                .collect(),
            equal: known
                .eq_group()
                .iter()
                .map(|class| class.iter().filter_map(encode).collect())
                .collect(),
            constant: known.constants().into_iter().filter_map(constant).collect(),
        }
    }

    fn about(
        self,
        schema: SchemaRef,
        task: &TaskContext,
        codec: &Codec,
    ) -> Result<EquivalenceProperties> {
        let decode = |bytes: &Vec<u8>| {
            let node = PhysicalExprNode::decode(&bytes[..])
                .map_err(|error| internal_datafusion_err!("{error}"))?;
            parse_physical_expr(&node, task, &schema, codec)
        };
        let mut known = EquivalenceProperties::new(schema.clone());
        for pair in self.equal.iter().flat_map(|class| class.windows(2)) {
            known.add_equal_conditions(decode(&pair[0])?, decode(&pair[1])?)?;
        }
        for (expr, is_uniform) in &self.constant {
            let across = if *is_uniform {
                AcrossPartitions::Uniform(None)
            } else {
                AcrossPartitions::Heterogeneous
            };
            known.add_constants([ConstExpr::new(decode(expr)?, across)])?;
        }
        for ordering in self.orderings {
            let sort = |(expr, descending, nulls_first)| {
                Ok(PhysicalSortExpr::new(decode(&expr)?, SortOptions { descending, nulls_first }))
            };
            known.add_ordering(ordering.into_iter().map(sort).collect::<Result<Vec<_>>>()?);
        }
        Ok(known)
    }
}

/// A work table does not tell which columns it picks, so they are picked above it, by name.
pub fn with_whole_work_table(query: &RecursiveQueryExec) -> Result<Plan> {
    let (name, whole) = (query.name(), query.schema());
    let widen = |plan: Plan| {
        if plan.downcast_ref::<WorkTableExec>().is_none_or(|table| table.name() != name) {
            return Ok(Transformed::no(plan));
        }
        let pick = |field: &FieldRef| Ok((col(field.name(), &whole)?, field.name().clone()));
        let columns = plan.schema().fields().iter().map(pick).collect::<Result<Vec<_>>>()?;
        let table = Arc::new(WorkTableExec::new(name.into(), whole.clone(), None)?);
        Ok(Transformed::yes(Arc::new(ProjectionExec::try_new(columns, table)?) as Plan))
    };
    let (first, next) =
        (query.static_term().clone(), query.recursive_term().clone().transform_up(widen)?.data);
    Ok(Arc::new(RecursiveQueryExec::try_new(name.into(), whole, first, next, query.is_distinct())?))
}

/// With the host that the functions which it decodes are to run on.
pub struct Codec(pub Option<Arc<Host>>);

impl std::fmt::Debug for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Codec")
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        if let Some(UserFunction { declaration, .. }) = function.inner().downcast_ref() {
            bytes.extend(codec::encode(declaration));
        }
        Ok(())
    }

    fn try_decode_udf(&self, _: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        let declaration: Declaration = codec::decode(bytes).map_err(std::io::Error::from)?;
        Ok(declaration.function(self.0.clone())?)
    }

    fn try_encode(
        &self,
        plan: Plan,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let operator = if let Some(Leaf { source, .. }) = plan.downcast_ref() {
            let known = Known::of(plan.equivalence_properties());
            Operator::Leaf { source: source.clone(), partitions: partitions(&plan), known }
        } else if let Some(ApplyExec { step, .. }) = plan.downcast_ref() {
            Operator::Apply(step.clone())
        } else if let Some(query) = plan.downcast_ref::<RecursiveQueryExec>() {
            Operator::RecursiveQuery { name: query.name().into(), is_distinct: query.is_distinct() }
        } else if let Some(table) = plan.downcast_ref::<WorkTableExec>() {
            Operator::WorkTable { name: table.name().into() }
        } else {
            return not_impl_err!(
                "a plan with {} cannot be sent to other nodes",
                plan.name().trim_end_matches("Exec")
            );
        };
        bytes.extend(codec::encode(&(operator, ipc::encode_schema(&plan.schema())?)));
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        task: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let (operator, schema): (Operator, Bytes) =
            codec::decode(bytes).map_err(std::io::Error::from)?;
        let schema = ipc::decode_schema(&schema)?;
        Ok(match (operator, inputs) {
            (Operator::Leaf { source, partitions, known }, _) => {
                Arc::new(Leaf::new(source, known.about(schema, task, self)?, partitions))
            }
            (Operator::WorkTable { name }, _) => Arc::new(WorkTableExec::new(name, schema, None)?),
            (Operator::RecursiveQuery { name, is_distinct }, [first, next]) => {
                Arc::new(RecursiveQueryExec::try_new(
                    name,
                    schema,
                    first.clone(),
                    next.clone(),
                    is_distinct,
                )?)
            }
            (Operator::Apply(step), [input]) => ApplyExec::over(input.clone(), step, schema),
            _ => {
                return Err(internal_datafusion_err!("an operator has the wrong number of inputs"));
            }
        })
    }
}
